import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from p2pd import weights
from p2pd.tensors import kernel
from p2pd.tensors.dtypes import numpy_dtype
from tests.tensors.support import FORMATS, contents, f32, refused, seeded


def model(value):
    return {"w": f32(value, value), "steps": np.array(int(value)), "mask": np.array([value > 10])}


@pytest.mark.parametrize(("base", "first", "second", "merged"), [(0, 2, 6, 5), (10, 12, 18, 16.5)])
def test_the_weighted_merge_touches_floats_only(base, first, second, merged):
    result = weights.merge(model(base), [(model(first), 1), (model(second), 3)])
    assert contents(result) == contents(model(base) | {"w": f32(merged, merged)})


def test_modules_merge_and_load_back():
    base, first, second = (torch.nn.Linear(4, 2) for _ in range(3))
    for module, value in ((base, 10), (first, 12), (second, 18)):
        torch.nn.init.constant_(module.weight, value)
    base.load_state_dict(weights.state_dict(weights.merge(base, [(first, 1), (second.state_dict(), 3)])))
    assert base.weight.unique().tolist() == [16.5]


def test_sums_are_kept_in_float64():
    candidates = [({"w": f32(value)}, weight) for value, weight in ((2.0**30, 1), (2, 1.5), (-(2.0**29), 2))]
    assert weights.merge({"w": f32(0)}, candidates)["w"] == np.float32(3 / 4.5)


def test_no_candidates_give_no_result(tmp_path):
    assert weights.merge(model(1), []) is None
    assert weights.merge_to_file(model(1), [], tmp_path / "out") is None
    assert not list(tmp_path.iterdir())


def test_a_total_weight_of_zero_gives_the_base():
    assert contents(weights.merge(model(1), [(model(5), 0), (model(7), 0)])) == contents(model(1))


def test_a_candidate_of_zero_weight_is_skipped():
    poisoned = model(0) | {"w": f32(math.nan, math.inf)}
    assert weights.merge(model(0), [(poisoned, 0), (model(4), 2)])["w"].tolist() == [4, 4]


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf, -math.inf])
def test_a_negative_or_non_finite_weight_is_an_error(weight):
    with refused("bad_weight"):
        weights.merge(model(0), [(model(1), 1), (model(2), weight)])


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        ({"a": f32(1)}, "b is missing"),
        ({"a": f32(1), "b": f32(1), "c": f32(1)}, "c is not expected"),
        ({"a": f32(1), "b": f32(1, 2)}, "b has the shape [2]"),
    ],
)
def test_a_misfit_is_named_and_nothing_changes(candidate, words, tmp_path):
    base = {"a": f32(0), "b": f32(0)}
    with refused("tensor_mismatch", "Candidate 2", words):
        weights.merge_to_file(base, [({"a": f32(3), "b": f32(3)}, 1), (candidate, 1)], tmp_path / "out")
    assert contents(base) == contents({"a": f32(0), "b": f32(0)})
    assert not list(tmp_path.iterdir())


def test_the_root_ema_is_applied_once_after_the_merge():
    assert weights.root_ema(model(2), model(6), 0.25)["w"].tolist() == [3, 3]
    merged = weights.merge(model(10), [(model(12), 1), (model(18), 3)], root_ema=0.25)
    assert merged["w"].tolist() == [11.625, 11.625]


def test_decay_zero_is_exactly_the_base_and_one_exactly_the_merge():
    base, merged = {"w": f32(-0.0, 1e30, 0.1)}, {"w": f32(3, 1e-30, -0.0)}
    assert contents(weights.root_ema(base, merged, 0)) == contents(base)
    assert contents(weights.root_ema(base, merged, 1)) == contents(merged)


@pytest.mark.parametrize("decay", [-0.1, 1.1, math.nan])
def test_a_decay_outside_the_unit_interval_is_an_error(decay):
    with refused("bad_root_ema"):
        weights.root_ema(model(0), model(1), decay)


@pytest.mark.parametrize("name", ["out.safetensors", "out.bpk"])
def test_a_diverged_candidate_leaves_no_output(name, tmp_path):
    with refused("not_finite", "w"):
        weights.merge_to_file({"w": f32(0)}, [({"w": f32(math.nan)}, 1)], tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_constant_mask_of_infinities_survives():
    base, candidate = ({"mask": f32(0, -math.inf), "w": f32(value)} for value in (0, 2))
    assert contents(weights.merge(base, [(candidate, 1)])) == contents(candidate)


def test_a_merge_keeps_the_bases_metadata_but_not_its_claim_to_be_a_head():
    base = weights.Tensors({"w": f32(0)}, None, {"head": "a" * 64, "round": "3", "by": "me"})
    assert weights.merge(base, [({"w": f32(2)}, 1)]).metadata == {"by": "me"}
    assert weights.merge(base, [({"w": f32(2)}, 0)]).metadata == base.metadata


def test_ties_are_kept_and_a_broken_one_is_refused():
    shared = f32(0)
    assert weights.merge({"a": shared, "b": shared}, [({"a": f32(2), "b": f32(2)}, 1)]).ties == {"b": "a"}
    with refused("tensor_mismatch", "b is tied to a"):
        weights.merge({"a": shared, "b": shared}, [({"a": f32(2), "b": f32(3)}, 1)])


@pytest.mark.parametrize("format", FORMATS)
def test_a_merge_streams_into_every_format(format, tmp_path):
    path = weights.save(model(0), tmp_path / "out", format)
    weights.merge_to_file(path, [(model(2), 1), (model(6), 3)], path, force=True)
    assert weights.load(path)["w"].tolist() == [5, 5]
    assert list(tmp_path.iterdir()) == [path]


@seeded
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(["F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2"]),
    shares=st.lists(st.floats(1e-3, 1e6), min_size=1, max_size=5),
    decay=st.floats(0, 1),
)
def test_the_merge_is_the_exact_rational_result_rounded(seed, dtype, shares, decay):
    base, *others = np.random.default_rng(seed).normal(size=(len(shares) + 1, 24)).astype(numpy_dtype(dtype))
    merged = weights.merge({"w": base}, zip([{"w": o} for o in others], shares, strict=True), root_ema=decay)
    exact = []
    for old, *news in zip(*([Fraction(float(v)) for v in row] for row in (base, *others)), strict=True):
        moved = sum(Fraction(share) * (new - old) for share, new in zip(shares, news, strict=True))
        exact.append(float(old + Fraction(decay) * moved / sum(map(Fraction, shares))))
    # Float64's own error may tip a value that lies right between two neighbours.
    low, high = ((np.array(exact) + slack).astype(base.dtype).astype(float) for slack in (-1e-14, 1e-14))
    assert merged["w"].dtype == base.dtype
    assert np.all((low <= merged["w"].astype(float)) & (merged["w"].astype(float) <= high))


def test_the_bytes_depend_on_no_order_thread_count_or_block_size(monkeypatch):
    # In float64 nothing hides the rounding of a sum, and equal weights give no order of their own.
    base, *others = (weights.Tensors({"w": row}) for row in np.random.default_rng(0).normal(size=(5, 20_001)))
    candidates = list(zip(others, (0.3, 0.3, 0.3, 1.7), strict=True))
    settings = itertools.cycle(itertools.product((1, 2, 5), (256, 768, 1 << 15)))
    results = set()
    for order, (threads, block) in zip(itertools.permutations(candidates), settings, strict=False):
        monkeypatch.setattr(kernel, "BLOCK", block)
        monkeypatch.setattr(kernel, "WIDE_BLOCK", block)
        results.add(weights.merge(base, order, root_ema=0.9, threads=threads)["w"].tobytes())
    assert len(results) == 1
