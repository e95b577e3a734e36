"""The C kernel against numpy, its reference: the same bytes, and the same refusals."""

import itertools
import math
import subprocess
import sys
import threading
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
import pytest

from p2pd import weights
from p2pd.core.errors import Refusal
from p2pd.tensors import codecs, exchange, native
from p2pd.tensors.codecs import Source, encode_lossy, source_of
from p2pd.tensors.dtypes import WIDE_BLOCK, numpy_dtype
from p2pd.tensors.kernel import Part, Rule, TensorMerge, run_merge
from tests.tensors.support import CODECS, ROOT, contents, spec
from tests.tensors.workload import fingerprint

FLOATS = ["F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2"]
SIZES = [1, 2, 7, 63, 64, 65, 129, 255, 256, 257, 511, 777, 1601]
LARGEST = float(np.finfo(np.float32).max)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # overflow is the point


def test_the_kernel_was_built():
    assert native.kernel, "Run `make install`, or `python setup.py build_ext --inplace` to see why it fails."


def agreed(work):
    """What `work` gives or why it is refused, which must not depend on the kernel."""
    outcomes = []
    for kernel in (native.kernel, None):
        with mock.patch.object(native, "kernel", kernel):
            try:
                outcomes.append(work())
            except Refusal as refusal:
                outcomes.append(f"{refusal.reason}: {refusal}")
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def floats(rng, size, dtype="F32", *, harm=0.0):
    """Awkward values at an odd address. With the chance `harm`, one is huge or not finite."""
    values = pick(
        rng,
        rng.normal(size=size),
        rng.normal(size=size) * 10.0 ** rng.integers(-46, 2, size),
        rng.normal(size=size) * pick(rng, 1e-7, 1e-39, 1e-43, 1e-310),  # subnormal in one dtype or another
        rng.integers(-14, 15, size) / 2,  # these three lie halfway between steps of int4, int8 and bf16
        rng.integers(-254, 255, size) / 2,
        rng.integers(256, 512, size) / 256,
        np.full(size, -0.0),
    )
    values[rng.random(size) < 0.1] *= 0
    if rng.random() < harm:
        values[pick(rng, 0, -1, size // 2)] = pick(rng, math.nan, math.inf, LARGEST, -LARGEST, 6e4, 1e308)
    return misaligned(rng, values.astype(numpy_dtype(dtype)))


def misaligned(rng, values):
    offset = int(rng.integers(4))
    moved = np.empty(offset + values.nbytes, np.uint8)[offset:].view(values.dtype)
    moved[...] = values
    return moved


def source(rng, size, stored, harm):
    if stored in FLOATS:
        return source_of(floats(rng, size, stored, harm=harm))
    # A peer may send what no encoder of ours would: the lowest step, or a negative scale.
    codec = codecs.CODECS[stored]
    entries = codec.components("w", (size,))
    steps = rng.integers(0, 256, entries["values"].size, np.uint8).view(numpy_dtype(entries["values"].dtype))
    if stored == "int2":
        halves = floats(rng, entries["magnitudes"].size, "BF16", harm=harm).view(np.uint16)
        return Source(codec, {"values": steps, "magnitudes": halves})
    return Source(codec, {"values": steps, "scales": floats(rng, entries["scales"].size, harm=harm)})


@pytest.mark.parametrize("stored", [*FLOATS, "int8", "int4", "int2"])
def test_decoding_and_norms_agree(stored):
    def read(source, start, stop):
        out, squares = np.empty(stop - start), source.squares(start, stop)
        source.fill(start, out)
        return np.where(np.isnan(out), math.nan, out).tobytes(), squares.hex()

    rng = np.random.default_rng(0)
    for size, start in itertools.product([*SIZES, 9001], (0, 256)):
        agreed(partial(read, source(rng, start + size, stored, 0.2), start, start + size))


@pytest.mark.parametrize("codec", CODECS[1:])
def test_encoding_agrees(codec):
    def encode(cut, carried):
        components, rest = encode_lossy(codecs.CODECS[codec], "w", cut, carried)
        return contents(components), rest.tobytes()

    rng, kinds = np.random.default_rng(1), Counter()
    for size in SIZES * 20:
        cut, carried = floats(rng, size, harm=0.3), pick(rng, None, floats(rng, size, harm=0.3))
        kinds[type(agreed(partial(encode, cut, carried)))] += 1
    assert kinds[tuple] > 100
    assert kinds[str] > 10


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("holds", ["deltas", "weights", "buffers"])
def test_merging_agrees(holds, dtype):
    def merge(parent, parts, velocity, rule, block):
        results = np.zeros((2, parent.size), parent.dtype)

        def put(row, values, start):
            results[row, start : start + values.size] = values

        job = TensorMerge("w", holds, parent, parts, partial(put, 0), velocity, partial(put, 1))
        run_merge([job], rule, threads=1, block=block)
        return results.tobytes()

    rng, kinds = np.random.default_rng(list(f"{holds}{dtype}".encode())), Counter()
    for size in SIZES * 3:
        harm = pick(rng, 0, 0, 0.5)
        parts = [
            Part(
                [source(rng, size, pick(rng, dtype, *FLOATS, *CODECS[2:]), harm) for _ in range(count)],
                pick(rng, 1.0, 0.3, 7e9, 5e-324),
                pick(rng, 1.0, 1.0, 0.3, 0.0),
            )
            for count in rng.integers(1, 4, rng.integers(1, 5))
        ]
        rule = Rule(
            pick(rng, 1.0, 0.9, 0.9, 0.0), pick(rng, 0.0, 0.6), pick(rng, 0.0, 0.0, 0.34), pick(rng, 1.0, 1.7)
        )
        parent, velocity = floats(rng, size, dtype, harm=harm), pick(rng, None, floats(rng, size, harm=harm))
        kinds[type(agreed(partial(merge, parent, parts, velocity, rule, pick(rng, None, 256, 768))))] += 1
    assert kinds[bytes] > 10
    assert kinds[str]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("codec", CODECS)
def test_a_delta_its_residual_and_its_norm_agree(tmp_path, codec, dtype):
    def publish():
        out, rest = tmp_path / "delta", tmp_path / "rest"
        norm = exchange.encode_delta(cut, out, specs, codec, residual_in=carried, residual_out=rest)
        assert exchange.screen_delta(out, specs, codec) == norm
        return norm, out.read_bytes(), codec == "fp32" or rest.read_bytes()

    rng, size = np.random.default_rng(2), WIDE_BLOCK + 333 if dtype == "F32" else 333
    specs = [spec("mean", 5, role="buffer"), spec("w", size)]
    cut = weights.save(
        {s.path: rng.normal(size=s.shape).astype(numpy_dtype(dtype)) for s in specs}, tmp_path / "a"
    )
    carried = weights.save({"w": rng.normal(0, 0.01, size).astype(np.float32)}, tmp_path / "b")
    assert isinstance(agreed(publish), tuple)


def test_without_the_extension_numpy_computes_the_same_heads():
    script = (
        "import sys; sys.modules['p2pd.tensors._native'] = None\n"
        "from p2pd.tensors import native\n"
        "from tests.tensors.workload import fingerprint\n"
        "print(native.kernel, fingerprint())"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["None", fingerprint()]


def calls(count=321):
    """Valid arguments for each function, and the places of its outputs."""

    def block(format):
        size_bytes = -(
            -count * {"F64": 64, "F32": 32, "BF16": 16, "int8": 8, "int4": 4, "int2": 2}[format] // 8
        )
        group = {"int8": 256, "int4": 64, "int2": 128}.get(format)
        return format, np.zeros(size_bytes, np.uint8), group and np.zeros(-(-count // group), np.float32)

    sources, parts = (block("int8"), block("int2"), block("BF16")), ((2, 1.0, 1.0), (1, 2.0, 0.5))
    return {
        "decode": ([count, block("int8"), block("F64")], [2]),
        "squares": ([count, block("int4"), ("F64", np.zeros(native.LANES), None)], [2]),
        "encode": ([count, *map(block, ("F32", "F32", "int4", "F32"))], [3, 4]),
        "merge": ([count, "deltas", sources, parts, (3.0, 1.3, 0.9, 0.6), *map(block, ["F32"] * 4)], [7, 8]),
    }


def spoilt(value):
    """Each way to make one buffer in `value` too short, too long, scattered or missing."""
    if isinstance(value, np.ndarray):
        yield from (value[:-1], np.append(value, value[:1]), value[::-1], None)
    elif isinstance(value, list | tuple):
        for place, item in enumerate(value):
            yield from ((*value[:place], each, *value[place + 1 :]) for each in spoilt(item))


@pytest.mark.parametrize("name", calls())
def test_the_kernel_refuses_buffers_that_do_not_fit(name):
    function, (arguments, outputs) = getattr(native.kernel, name), calls()[name]
    function(*arguments)
    bad = [*spoilt(arguments), *([count, *arguments[1:]] for count in (-1, 0, 323, 2**61 + 321, 2**63 - 1))]
    for place in outputs:
        format, values, scales = arguments[place]
        for block in ((format, values.tobytes(), scales), ("F16", values, scales), (format, values), values):
            bad.append([*arguments[:place], block, *arguments[place + 1 :]])
    for each in bad:
        with pytest.raises((ValueError, TypeError, BufferError)):
            function(*each)


@pytest.mark.parametrize("counts", [(), (2,), (2, 2), (3, 0), (4, -1), (2**63 - 1, 4)])
def test_the_kernel_refuses_parts_that_do_not_match_their_sources(counts):
    arguments, _ = calls()["merge"]
    arguments[3] = tuple((count, 1.0, 1.0) for count in counts)
    with pytest.raises(ValueError, match="source"):
        native.kernel.merge(*arguments)


@pytest.mark.parametrize("name", calls())
def test_the_kernel_lets_go_of_its_buffers(name):
    function, (arguments, _) = getattr(native.kernel, name), calls()[name]
    blocks = [*arguments[1:]] if name != "merge" else [*arguments[2], *arguments[5:]]
    arrays = [array for block in blocks for array in block if isinstance(array, np.ndarray)]
    before = list(map(sys.getrefcount, arrays))
    function(*arguments)
    with pytest.raises(ValueError, match="length"):
        function(*arguments[:-1], (arguments[-1][0], bytearray(1), None))
    assert list(map(sys.getrefcount, arrays)) == before


@pytest.mark.parametrize("name", calls())
def test_other_threads_run_during_a_call(name):
    function, (arguments, _) = getattr(native.kernel, name), calls(WIDE_BLOCK)[name]
    go, interval_s, ran = threading.Event(), sys.getswitchinterval(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    sys.setswitchinterval(1000)  # so that only the kernel can hand over the GIL
    try:
        other.start()
        go.set()
        assert any((function(*arguments), ran)[1] for _ in range(100_000))
    finally:
        sys.setswitchinterval(interval_s)
        other.join()
