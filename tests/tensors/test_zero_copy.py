import ctypes
import gc
import subprocess
import sys

import numpy as np
import pytest

from p2pd import weights
from tests.tensors.support import ROOT, f32, private_bytes

MAPPABLE = ["safetensors", "burnpack"]


def give_back_free_memory():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def lies_in(array, buffer):
    start = np.frombuffer(buffer, np.uint8).ctypes.data
    return start <= array.ctypes.data < start + len(buffer)


@pytest.mark.parametrize("format", MAPPABLE)
@pytest.mark.parametrize(
    ("holder", "zero_copy", "is_view"),
    [(bytes, None, True), (bytes, False, False), (bytearray, None, False), (bytearray, True, True)],
)
def test_only_a_read_only_buffer_is_viewed_by_default(format, holder, zero_copy, is_view):
    buffer = holder(weights.to_bytes({"w": f32(1, 2)}, format))
    array = weights.load(buffer, zero_copy=zero_copy)["w"]
    assert lies_in(array, buffer) == is_view
    assert array.flags.writeable == (holder is bytearray or not is_view)


@pytest.mark.parametrize("format", [*MAPPABLE, "torch"])
@pytest.mark.parametrize("load", [weights.load, weights.state_dict])
def test_reading_a_file_takes_no_private_memory_unless_asked(tmp_path, format, load):
    size = 48 << 20
    path = weights.save({"w": np.ones(size // 4, np.float32)}, tmp_path / "big", format)
    load(weights.to_bytes({"w": f32(1)}, format))
    give_back_free_memory()  # or malloc could serve the copy from what earlier tests have left
    before = private_bytes()
    viewed = load(path)
    assert viewed["w"].max() == 1
    assert private_bytes() - before < size / 8
    copied = load(path, zero_copy=False)
    assert private_bytes() - before > size / 2
    assert copied["w"].max() == 1
    path.unlink()


@pytest.mark.parametrize("format", [*MAPPABLE, "torch"])
def test_a_view_outlives_its_file_and_cannot_alter_it(tmp_path, format):
    path = weights.save({"w": f32(1, 2)}, tmp_path / "model", format)
    before = path.read_bytes()
    array, tensor = weights.load(path)["w"], weights.state_dict(path)["w"]
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 9
    tensor[0] = 9
    assert path.read_bytes() == before
    path.unlink()
    gc.collect()
    assert (array.tolist(), tensor.tolist()) == ([1, 2], [9, 2])


def test_torch_tensors_from_bytes_cannot_alter_them():
    data = weights.to_bytes({"w": f32(1)})
    weights.state_dict(data)["w"][0] = 9
    assert weights.load(data)["w"] == 1


def test_nothing_but_a_torch_file_imports_torch(tmp_path):
    script = (
        "import sys, numpy, p2pd.tensors.exchange, p2pd.cli.tensors.inspection\n"
        "from p2pd import weights\n"
        "path = weights.save({'w': numpy.ones(2)}, sys.argv[1])\n"
        "weights.describe(path), weights.merge(path, [(path, 1)]), weights.flatten(path)\n"
        "print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, tmp_path / "m.bpk"]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout == "False\n"
