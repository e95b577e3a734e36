import errno
import itertools
import math
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2pd import weights
from p2pd.core.errors import Refusal
from p2pd.core.manifest import MergeSettings
from p2pd.tensors import exchange
from p2pd.tensors.dtypes import numpy_dtype
from p2pd.tensors.exchange import Term
from p2pd.tensors.kernel import MAX_GAIN
from tests.tensors import reference
from tests.tensors.support import CODECS, contents, f32, refused, seeded, spec, write_delta

SPECS = (spec("empty", 0, 3), spec("mean", 3, role="buffer"), spec("scalar"), spec("w", 9, 59))


def filled(value):
    return {each.path: np.full(each.shape, value, np.float32) for each in SPECS}


def noise(rng, specs=SPECS):
    return {each.path: rng.normal(size=each.shape).astype(np.float32) for each in specs}


def step(folder, parent, terms, momentum=None, specs=SPECS, *, settings, **options):
    outputs = folder / "next", folder / "next-momentum"
    outputs[1].unlink(missing_ok=True)
    exchange.outer_step(
        weights.save(parent, folder / "parent", force=True),
        momentum and weights.save(momentum, folder / "momentum", force=True),
        terms,
        specs,
        MergeSettings(**{"root_ema": 1.0, "momentum": 0.0, "codec": "fp32"} | settings),
        weights_out=outputs[0],
        momentum_out=outputs[1],
        **options,
    )
    return [weights.load(path.read_bytes()) if path.exists() else None for path in outputs]


def terms_of(folder, *pairs):
    return [Term((write_delta(folder, i, filled(v), SPECS),), w, 1.0) for i, (v, w) in enumerate(pairs)]


@pytest.mark.parametrize(("root_ema", "expected"), [(1.0, 16.5), (0.25, 11.625), (0.0, 10)])
def test_a_round_without_momentum_is_the_weighted_merge(tmp_path, root_ema, expected):
    terms = terms_of(tmp_path, (2, 1), (8, 3))
    head, momentum = step(tmp_path, filled(10), terms, settings={"root_ema": root_ema})
    assert contents(head) == contents(filled(expected) | {"mean": f32(6.5, 6.5, 6.5)})
    assert momentum is None


def test_momentum_carries_over_for_trainable_tensors_only(tmp_path):
    terms, settings = terms_of(tmp_path, (4, 1)), {"momentum": 0.5}
    head, momentum = step(tmp_path, filled(0), terms, settings=settings)
    assert (head["scalar"], momentum["scalar"], head["mean"][0]) == (6, 4, 4)
    exchange.screen_momentum(tmp_path / "next-momentum", SPECS)
    head, momentum = step(tmp_path, head, terms, momentum, settings=settings)
    assert (head["scalar"], momentum["scalar"], head["mean"][0]) == (13, 6, 4)
    assert "mean" not in momentum


def test_a_term_adds_its_deltas_takes_its_last_buffers_and_is_scaled(tmp_path):
    paths = tuple(write_delta(tmp_path, value, filled(value), SPECS) for value in (2, 6))
    head, _ = step(tmp_path, filled(10), [Term(paths, 3.0, 0.5)], settings={})
    assert (head["scalar"], head["mean"][0]) == (14, 8)


@pytest.mark.parametrize(("trim", "expected"), [(0.25, 2.5), (0.2, (1 + 2 + 9 + 5000) / 10)])
def test_trimming_drops_the_extremes_once_there_are_enough_terms(tmp_path, trim, expected):
    terms = terms_of(tmp_path, (1, 1), (1000, 5), (3, 3), (2, 1))
    head, _ = step(tmp_path, filled(0), terms, settings={"trim": trim})
    assert contents(head) == contents(filled(expected))


def gain_on(folder, cuts, shares, trim=0.0):
    """How many times longer the step is than under the plain mean. Buffers must not differ."""
    terms = [Term((write_delta(folder, i, cut, SPECS),), shares[i]) for i, cut in enumerate(cuts)]
    plain, gained = (
        step(folder, filled(0), terms, settings={"rule": rule, "trim": trim})[0]
        for rule in ("mean", "whitened")
    )
    assert gained["mean"].tolist() == plain["mean"].tolist()
    return np.linalg.norm(gained["w"]) / np.linalg.norm(plain["w"])


@pytest.mark.parametrize(
    ("shares", "gain"), [([7], 1), ([3, 4], 7 / 5), ([1e-200] * 4, 2), ([1] * 90, MAX_GAIN)], ids=str
)
def test_the_gain_of_independent_deltas_follows_their_authors(tmp_path, shares, gain):
    rng = np.random.default_rng(4)
    assert gain_on(tmp_path, [noise(rng) for _ in shares], shares) == pytest.approx(gain, rel=0.05)


@pytest.mark.parametrize("trim", [0, 0.2])
def test_deltas_that_agree_get_no_gain(tmp_path, trim):
    assert gain_on(tmp_path, [noise(np.random.default_rng(4))] * 9, [1] * 9, trim) == pytest.approx(1)


def test_a_delta_that_is_trimmed_away_cannot_raise_the_gain(tmp_path):
    cuts = [noise(np.random.default_rng(4))] * 4 + [filled(1e6)]
    assert gain_on(tmp_path, cuts, [1, 1, 1, 1, 500], trim=0.2) == pytest.approx(1)


@seeded
@given(
    seed=st.integers(0, 2**32),
    shapes=st.lists(
        st.tuples(st.integers(1, 2), st.floats(0.1, 1e9), st.sampled_from([1.0, 0.3])), min_size=1, max_size=4
    ),
    settings=st.fixed_dictionaries(
        {
            "codec": st.sampled_from(CODECS),
            "root_ema": st.sampled_from([0.9, 1.0, 0.0]),
            "momentum": st.sampled_from([0.6, 0.0]),
            "trim": st.sampled_from([0.0, 0.34]),
            "rule": st.sampled_from(["mean", "whitened"]),
        }
    ),
)
def test_the_outer_step_matches_the_specification_bit_for_bit(tmp_path, seed, shapes, settings):
    rng, names = np.random.default_rng(seed), itertools.count()
    terms = [
        Term(
            tuple(write_delta(tmp_path, next(names), noise(rng), SPECS, settings["codec"]) for _ in range(n)),
            w,
            s,
        )
        for n, w, s in shapes
    ]
    parent, carried = noise(rng), noise(rng, [each for each in SPECS if each.role == "trainable"])
    results = step(tmp_path, parent, terms, carried, settings=settings, block=256)
    expected = reference.outer_step(
        weights.to_bytes(parent),
        weights.to_bytes(carried),
        [([path.read_bytes() for path in term.paths], term.weight, term.scale) for term in terms],
        [each.model_dump() for each in SPECS],
        settings,
    )
    assert tuple({path: a.tobytes() for path, a in (each or {}).items()} for each in results) == expected


@pytest.mark.parametrize("codec", CODECS)
def test_the_bytes_depend_on_no_thread_count_or_block_size(tmp_path, codec):
    rng, specs = np.random.default_rng(1), (spec("w", 70_001),)
    terms = [
        Term((write_delta(tmp_path, i, noise(rng, specs), specs, codec),), i + 0.1, 1.0) for i in range(3)
    ]
    parent, settings = noise(rng, specs), {"codec": codec, "momentum": 0.6, "rule": "whitened"}
    results = {
        tuple(
            map(
                weights.to_bytes,
                step(tmp_path, parent, terms, None, specs, settings=settings, threads=t, block=b),
            )
        )
        for t, b in ((1, 1 << 20), (2, 256), (7, 768), (3, 1 << 15))
    }
    assert len(results) == 1


def test_a_head_that_is_not_finite_is_refused_and_removed(tmp_path):
    with refused("not_finite"):
        step(tmp_path, filled(3e38), terms_of(tmp_path, (3e38, 1)), settings={"momentum": 0.5})
    assert not list(tmp_path.glob("next*"))


def test_a_full_disk_is_an_os_error_and_leaves_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    terms = terms_of(tmp_path, (1, 1))
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(OSError, match="No space"):
        step(tmp_path, filled(0), terms, settings={"momentum": 0.5})
    assert not list(tmp_path.glob("next*"))


@pytest.mark.parametrize("dtype", ["F64", "F32", "F16", "BF16"])
@pytest.mark.parametrize(
    ("codec", "error"), [("fp32", 0), ("bf16", 2**-8), ("int8", 0.501 / 127), ("int4", 0.501 / 7)]
)
def test_a_codec_stays_within_half_a_step_and_keeps_the_rest(tmp_path, codec, error, dtype):
    cut = {path: a.astype(numpy_dtype(dtype)) for path, a in noise(np.random.default_rng(2)).items()}
    source, out, residual = weights.save(cut, tmp_path / "cut"), tmp_path / "delta", tmp_path / "residual"
    norm = exchange.encode_delta(source, out, SPECS, codec, residual_in=None, residual_out=residual)
    decoded = {s.path: np.array(reference.decode(out.read_bytes(), s.model_dump(), codec)) for s in SPECS}
    values = cut["w"].astype(float).ravel()
    assert np.abs(decoded["w"] - values).max() <= error * np.abs(values).max()
    assert decoded["mean"].tolist() == cut["mean"].astype(float).tolist()
    assert norm == exchange.screen_delta(out, SPECS, codec)
    assert norm == pytest.approx(math.hypot(*decoded["w"], *decoded["scalar"]), rel=1e-12)
    assert out.stat().st_size <= exchange.max_bytes(SPECS, codec)
    if codec != "fp32":
        assert weights.load(residual)["w"].tobytes() == (values - decoded["w"]).astype(np.float32).tobytes()


def test_error_feedback_delivers_what_one_round_rounds_away(tmp_path):
    specs, sent, residual = (spec("w", 2),), np.zeros(2), None
    for round_ in range(30):
        path = write_delta(tmp_path, round_, {"w": f32(7, 0.1)}, specs, "int4", residual)
        sent += reference.decode(path.read_bytes(), specs[0].model_dump(), "int4")
        residual = tmp_path / f"{round_}-residual"
    assert sent.tolist() == [210, 3]


@pytest.mark.parametrize("codec", CODECS[1:])
def test_a_residual_may_be_rewritten_in_place(tmp_path, codec):
    specs = (spec("w", 300_001),)
    cut = weights.save({"w": np.random.default_rng(3).standard_normal(300_001, np.float32)}, tmp_path / "cut")
    first, second, kept, beside = (tmp_path / name for name in ("first", "second", "kept", "beside"))
    exchange.encode_delta(cut, first, specs, codec, residual_in=None, residual_out=kept)
    exchange.encode_delta(cut, first, specs, codec, residual_in=kept, residual_out=beside)
    exchange.encode_delta(cut, second, specs, codec, residual_in=kept, residual_out=kept)
    assert (second.read_bytes(), kept.read_bytes()) == (first.read_bytes(), beside.read_bytes())


@pytest.mark.parametrize("codec", ["int8", "int4"])
@pytest.mark.parametrize("value", [0, 1e-45, 1e-42, 3e38])
def test_extreme_magnitudes_encode(tmp_path, codec, value):
    path = write_delta(tmp_path, "d", filled(value), SPECS, codec)
    assert exchange.screen_delta(path, SPECS, codec) == pytest.approx(
        value * math.sqrt(532), rel=1e-6, abs=1e-41
    )


@pytest.mark.parametrize(
    ("codec", "share"), [("bf16", 0.501), ("int8", 0.255), ("int4", 0.142), ("int2", 0.072)]
)
def test_codecs_shrink_a_delta(codec, share):
    specs = [spec("w", 1000, 1000)]
    assert exchange.max_bytes(specs, codec) < share * exchange.max_bytes(specs, "fp32")


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("path", ["mean", "w"])
def test_a_cut_that_is_not_finite_publishes_nothing(tmp_path, codec, path):
    cut = filled(1)
    cut[path].flat[-1] = math.nan
    with refused("not_finite", path):
        write_delta(tmp_path, "d", cut, SPECS, codec)
    assert [file.name for file in tmp_path.iterdir()] == ["d-cut.safetensors"]


@pytest.mark.parametrize(
    ("changes", "metadata", "reason"),
    [
        ({"w:scales": f32(1, math.inf, 1)}, {}, "not_finite"),
        ({"mean": f32(1, math.nan, 1)}, {}, "not_finite"),
        ({"w:scales": f32(1, 1)}, {}, "bad_layout"),
        ({"w:scales": None}, {}, "bad_layout"),
        ({"w:values": np.zeros(531, np.uint8)}, {}, "bad_layout"),
        ({"mean": np.zeros(3, np.float16)}, {}, "bad_layout"),
        ({"w": np.zeros(1, np.float32)}, {}, "bad_layout"),
        ({"mean": None}, {}, "layout_hash"),
        ({"extra": f32(1)}, {}, "layout_hash"),
        ({}, {"p2pd.shapes": '{"empty":[0,3],"scalar":[],"w":[59,9]}'}, "layout_hash"),
        ({}, {"p2pd.shapes": '{"w":[-1]}'}, "malformed"),
        ({}, {"p2pd.codec": "int4"}, "wrong_codec"),
        ({"extra": np.zeros(5000, np.float32)}, {}, "too_large"),
    ],
)
def test_screening_names_what_is_wrong_with_a_delta(tmp_path, changes, metadata, reason):
    good = weights.load(write_delta(tmp_path, "d", filled(1), SPECS, "int8"))
    stored = {path: array for path, array in (good.stored | changes).items() if array is not None}
    bad = weights.save(weights.Tensors(stored, None, good.metadata | metadata), tmp_path / "bad")
    with pytest.raises(Refusal) as caught:
        exchange.screen_delta(bad, SPECS, "int8")
    assert caught.value.reason == reason


@pytest.mark.parametrize("codec", ["int4", "int2"])
def test_a_damaged_delta_is_only_ever_a_refusal(tmp_path, codec):
    rng, path = np.random.default_rng(3), write_delta(tmp_path, "d", filled(1), SPECS, codec)
    good, reasons = path.read_bytes(), set()
    for _ in range(300):
        data = bytearray(good)
        data[rng.integers(len(good))] = rng.choice(list(b'0189-."[{\xff\0e'))
        path.write_bytes(data)
        try:
            assert math.isfinite(exchange.screen_delta(path, SPECS, codec))
        except Refusal as refusal:
            reasons.add(refusal.reason)
    assert {"malformed", "bad_layout"} <= reasons


def test_weights_become_canonical_float32_from_any_float(tmp_path):
    source = weights.save({p: a.astype(numpy_dtype("BF16")) for p, a in filled(1.5).items()}, tmp_path / "in")
    exchange.write_weights(source, tmp_path / "head", SPECS)
    exchange.screen_weights(tmp_path / "head", SPECS)
    assert (tmp_path / "head").read_bytes() == weights.to_bytes(filled(1.5))
    with refused("bad_layout", "F32"):
        exchange.screen_weights(source, SPECS)


def test_weights_are_found_under_either_name_of_a_tie(tmp_path):
    shared = f32(4)
    source = weights.save({"a": shared, "b": shared}, tmp_path / "in")
    exchange.write_weights(source, tmp_path / "head", [spec("b", 1)])
    assert contents(weights.load(tmp_path / "head")) == contents({"b": shared})


@pytest.mark.parametrize(
    ("changes", "reason", "words"),
    [
        ({"mean": f32(0, math.inf, 0)}, "not_finite", "mean"),
        ({"mean": None}, "layout_hash", "mean is missing"),
        ({"extra": f32(1)}, "layout_hash", "extra is not expected"),
        ({"mean": f32(1)}, "layout_hash", "mean has the shape [1]"),
        ({"mean": np.arange(3)}, "bad_layout", "mean"),
    ],
)
def test_bad_weights_are_refused_from_the_learner_and_from_a_peer(tmp_path, changes, reason, words):
    source = weights.save({p: a for p, a in (filled(1) | changes).items() if a is not None}, tmp_path / "in")
    with refused(reason, words):
        exchange.write_weights(source, tmp_path / "head", SPECS)
    with refused(reason, words):
        exchange.screen_weights(source, SPECS)
    assert not (tmp_path / "head").exists()
