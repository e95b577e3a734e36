"""Many small tensors go to the C kernel together, and come out as numpy makes them one at a time."""

import math
from unittest import mock

import numpy as np
import pytest

from p2pd import weights
from p2pd.core.manifest import MergeSettings
from p2pd.tensors import exchange, native, safetensors_file
from p2pd.tensors.dtypes import WIDE_BLOCK
from p2pd.tensors.exchange import Term
from tests.tensors.support import CODECS, spec, write_delta
from tests.tensors.test_native import agreed

SIZES = [0, 1, 3, 127, 128, 129, 257, 1000] * 70 + [WIDE_BLOCK - 1, WIDE_BLOCK]
SPECS = [spec("mean", 5, role="buffer"), *(spec(f"w{i:04}", size) for i, size in enumerate(SIZES))]


def values(seed, specs=SPECS):
    rng = np.random.default_rng(seed)
    return {each.path: rng.normal(size=each.shape).astype(np.float32) for each in specs}


def two_rounds(folder, cuts, codec, specs=SPECS):
    """The norms, and the bytes of every file."""
    parent, momentum, made = weights.save(values(0, specs), folder / "parent", force=True), None, []
    settings = MergeSettings(codec=codec, rule="whitened")
    for round_ in range(2):
        residual = folder / "a0-residual" if round_ and codec != "fp32" else None
        a, b = (write_delta(folder, f"{n}{round_}", cuts[n], specs, codec, residual) for n in "ab")
        outputs = {"weights_out": folder / f"head{round_}", "momentum_out": folder / f"momentum{round_}"}
        terms = [Term((a,), 2.0), Term((b, a), 1.0, 0.5)]
        exchange.outer_step(parent, momentum, terms, specs, settings, **outputs)
        parent, momentum = outputs.values()
        made += [exchange.screen_delta(a, specs, codec), *(f.read_bytes() for f in (a, parent, momentum))]
    return made


@pytest.mark.slow
@pytest.mark.parametrize("codec", CODECS)
def test_batches_give_the_same_norms_and_bytes(tmp_path, codec):
    assert isinstance(agreed(lambda: two_rounds(tmp_path, {"a": values(1), "b": values(2)}, codec)), list)


@pytest.mark.parametrize("bad", [math.nan, 3e38])
def test_the_tensor_that_is_not_finite_is_named(tmp_path, bad):
    cut = values(1)
    cut["w0018"][:] = bad
    refusal = agreed(lambda: two_rounds(tmp_path, {"a": cut, "b": cut}, "int8"))
    assert refusal.startswith("not_finite") and "w0018" in refusal


def test_a_round_neither_parses_headers_nor_calls_the_kernel_for_each_tensor(tmp_path):
    specs = [spec(f"w{i:04}", 3) for i in range(2000)]
    cuts = {"a": values(1, specs), "b": values(2, specs)}
    two_rounds(tmp_path, cuts, "int2", specs)
    with (
        mock.patch.object(native, "kernel", wraps=native.kernel) as kernel,
        mock.patch.object(safetensors_file, "read_header", wraps=safetensors_file.read_header) as parse,
    ):
        two_rounds(tmp_path, cuts, "int2", specs)
    assert 0 < len(kernel.method_calls) < 100
    assert not parse.called


@pytest.mark.parametrize(
    "offsets", [[0, 0], [0, 0, 13, 0], [0, 0, -1, 0], [0, 0, 2**63 - 1, 0], [0, 25, 12, 0]]
)
def test_the_kernel_refuses_pieces_outside_their_buffer(offsets):
    counts, data, lanes = np.array([3, 3]), np.zeros(24, np.uint8), np.zeros(2 * native.LANES)
    native.kernel.squares(counts, ("F32", data, np.array([0, 0, 12, 0])), ("F64", lanes, None))
    with pytest.raises(ValueError, match=r"length|offsets"):
        native.kernel.squares(counts, ("F32", data, np.array(offsets)), ("F64", lanes, None))


def test_a_merge_hashes_large_tensors_as_it_writes_them_over_any_old_file(tmp_path):
    specs = [spec("a", 5), spec("b", 700_001), spec("c", 200_000)]
    parent, out = weights.save(values(0, specs), tmp_path / "parent"), tmp_path / "out"
    terms = [Term((write_delta(tmp_path, "one", values(1, specs), specs),), 1.0)]
    out.write_bytes(b"\xff" * 5_000_000)
    outputs = {"weights_out": out, "momentum_out": tmp_path / "momentum"}

    known = exchange.outer_step(parent, None, terms, specs, MergeSettings(codec="fp32"), **outputs)[out]
    plain = exchange.describe(out, kind="momentum")
    assert len(known) >= 3 and exchange.describe(out, kind="momentum", known=known) == plain
    exchange.screen_weights(out, specs)
