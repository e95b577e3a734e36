import json
import math
import os
import struct

import cbor2
import numpy as np
import pytest
import safetensors.torch
import torch
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from p2pd import weights
from p2pd.tensors import safetensors_file
from p2pd.tensors.dtypes import COMMON_NAMES, numpy_dtype
from p2pd.tensors.recognise import EXTENSIONS
from p2pd.tensors.state import Entry
from tests.tensors.support import FORMATS, contents, f32, refused, seeded

# examples/mnist-inference-web/model.bpk in Burn's repository
MNIST = os.environ.get("P2PD_BURN_MNIST")


def any_bits(rng, dtype, shape, format):
    if dtype == "BOOL":
        return np.asarray(rng.random(shape) < 0.5)
    array = np.frombuffer(
        bytearray(rng.bytes(math.prod(shape) * numpy_dtype(dtype).itemsize)), numpy_dtype(dtype)
    )
    if format.startswith("json") and dtype[0] in "FB":
        with np.errstate(invalid="ignore"):
            array[np.isnan(array)] = math.nan  # JSON keeps no NaN's payload
    return array.reshape(shape)


@pytest.mark.parametrize("format", FORMATS)
@settings(seeded, max_examples=12)
@given(seed=st.integers(0, 2**32), shape=st.lists(st.integers(0, 5), max_size=3), name=st.text(max_size=6))
def test_every_dtype_survives_and_saves_to_the_same_bytes(format, seed, shape, name):
    rng = np.random.default_rng(seed)
    dtypes = [dtype for dtype in COMMON_NAMES if format != "burnpack" or not dtype.startswith("F8")]
    model = {f"{name}.{dtype}": any_bits(rng, dtype, tuple(shape), format) for dtype in dtypes}
    model["tied"] = model[f"{name}.F32"]
    data = weights.to_bytes(weights.Tensors.of(model, {"note": name}), format)
    loaded = weights.load(data)
    assert contents(loaded) == contents(model)
    assert loaded["tied"] is loaded[f"{name}.F32"]
    assert loaded.metadata == {"note": name}
    assert weights.to_bytes(loaded, format) == data


@pytest.mark.parametrize("precision", ["full", "half"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_file_gets_its_extension_and_becomes_an_artifact(tmp_path, format, precision):
    model = {
        "w": f32(0.1, -math.inf, *range(99)),
        "b": f32(3).astype(numpy_dtype("BF16")),
        "n": np.array(70_000),
    }
    path = weights.save(model, tmp_path / "model", format, precision=precision)
    assert path.name == "model" + EXTENSIONS[format][0]
    assert path.read_bytes() == weights.to_bytes(dict(reversed(model.items())), format, precision=precision)
    narrowed = {"w": model["w"].astype(np.float16)} if precision == "half" else {}
    assert contents(weights.load(tmp_path / "model", format)) == contents(model | narrowed)

    options = {"head": "a" * 64, "base_head": "b" * 64, "chunk_bytes": 64}
    found = weights.describe(path, **options)
    assert found == weights.describe(path.read_bytes(), **options)
    assert (found.format, found.precision) == (format, precision)
    assert found.kind == {"full": "full_head", "half": "serving_head"}[precision]
    assert (found.head, found.base_head) == ("a" * 64, "b" * 64)
    assert found.schema_hash == weights.inventory(model).schema_hash
    assert max(chunk.length for chunk in found.chunks) == 64
    for start, chunk in zip(found.offsets, found.chunks, strict=True):
        assert blake3(path.read_bytes()[start : start + chunk.length]).hexdigest() == chunk.hash


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_without_tensors_and_a_long_one_survive(format):
    for model in ({}, {"long": np.arange(300_000, dtype=np.uint8)}):
        assert contents(weights.load(weights.to_bytes(model, format), format)) == contents(model)


@pytest.mark.parametrize("size", [0, -1, 1 << 30])
def test_an_impossible_chunk_size_is_an_error(size):
    with refused("bad_chunk_size"):
        weights.describe(weights.to_bytes({"w": f32(1)}), chunk_bytes=size)


@pytest.mark.parametrize("format", ["safetensors", "burnpack"])
def test_a_large_tensor_keeps_its_chunks_whatever_its_neighbours(format):
    large = np.arange(50, dtype=np.float32)
    own = {blake3(large.tobytes()[start : start + 64]).hexdigest() for start in range(0, 200, 64)}
    for neighbours in ({}, {"a": f32(1), "z": f32(2)}, {"another": f32(1, 2, 3)}):
        found = weights.describe(weights.to_bytes({"large": large} | neighbours, format), chunk_bytes=64)
        assert own <= {chunk.hash for chunk in found.chunks}


def test_memory_order_and_byte_order_leave_no_trace():
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    forms = (matrix, np.asfortranarray(matrix), matrix.astype(">f4"), torch.tensor(matrix.T.copy()).T)
    assert len({weights.describe(weights.to_bytes({"w": form})).id for form in forms}) == 1


def language_model():
    model = nn.ModuleDict(
        {"model": nn.Embedding(5, 3), "lm_head": nn.Linear(3, 5), "norm": nn.BatchNorm1d(3)}
    )
    model.lm_head.weight = model.model.weight
    model.register_buffer("mask", torch.tensor([True, False]))
    model.register_buffer("nothing", torch.zeros(0, 2))
    return model.bfloat16()


def test_the_safetensors_library_reads_ours_and_we_read_its_ties(tmp_path):
    model = language_model()
    ours = weights.save(model, tmp_path / "ours")
    stored = safetensors.torch.load_file(ours)
    assert set(stored) == set(model.state_dict()) - {"lm_head.weight"}
    assert all(torch.equal(tensor, model.state_dict()[path]) for path, tensor in stored.items())
    safetensors.torch.save_model(model, tmp_path / "theirs.safetensors")
    assert contents(weights.load(tmp_path / "theirs.safetensors")) == contents(weights.load(ours))


def test_torch_reads_our_torch_files_without_p2pd(tmp_path):
    source, target = language_model(), language_model()
    target.load_state_dict(torch.load(weights.save(source, tmp_path / "model.pt"), weights_only=True))
    assert weights.to_bytes(target) == weights.to_bytes(source)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("wrapper", ["state_dict", "model", "net"])
def test_a_training_checkpoint_gives_its_state_dict(tmp_path, wrapper, zipped):
    model = language_model()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state[model.lm_head.bias]["momentum_buffer"] = torch.ones(5)
    content = {
        "epoch": 3,
        "loss": torch.tensor(1.0),
        "rng_state": torch.get_rng_state(),
        wrapper: model.state_dict(),
        "opt": optimizer.state_dict(),
    }
    torch.save(content, tmp_path / "last.pt", _use_new_zipfile_serialization=zipped)
    assert weights.to_bytes(tmp_path / "last.pt") == weights.to_bytes(model)


def test_two_state_dicts_need_a_key(tmp_path):
    torch.save({"model": {"w": torch.zeros(1)}, "ema": {"w": torch.ones(1)}}, tmp_path / "two.pt")
    for key in (None, "typo"):
        with refused("ambiguous_checkpoint", "`model`, `ema`", "--key"):
            weights.load(tmp_path / "two.pt", key=key)
    assert weights.load(tmp_path / "two.pt", key="ema")["w"] == 1


def test_weights_beside_a_nested_dict_are_not_dropped_in_silence(tmp_path):
    torch.save({"w": torch.zeros(2), "head": {"b": torch.ones(2)}}, tmp_path / "mixed.pt")
    with refused("ambiguous_checkpoint", "`.`, `head`"):
        weights.load(tmp_path / "mixed.pt")
    assert list(weights.load(tmp_path / "mixed.pt", key=".")) == ["w"]


def test_a_checkpoint_that_holds_itself_is_searched_once(tmp_path):
    content = {"model": {"w": torch.ones(1)}}
    content |= {str(number): content for number in range(1000)}
    torch.save(content, tmp_path / "loop.pt")
    assert list(weights.load(tmp_path / "loop.pt")) == ["w"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_folder_gives_its_model_in_any_format(tmp_path, format):
    weights.save({"w": f32(1)}, tmp_path / "adapter_model", format)
    assert contents(weights.load(tmp_path)) == contents({"w": f32(1)})


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_shards_are_read_through_their_index_or_folder(tmp_path, name):
    model, index = {"a": f32(1), "b": f32(2, 3)}, tmp_path / f"{name}.index.json"
    shards = {
        path: weights.save({path: array}, tmp_path / f"{path}-{name}").name for path, array in model.items()
    }
    index.write_text(json.dumps({"metadata": {"total_size": 12}, "weight_map": shards}))
    assert contents(weights.load(index)) == contents(weights.load(tmp_path)) == contents(model)
    for changes, reason in (
        ({"b": f"c-{name}"}, "missing_shard"),
        ({"b": f"../{tmp_path.name}/b-{name}"}, "bad_index"),
        ({"c": f"a-{name}"}, "bad_index"),
    ):
        index.write_text(json.dumps({"weight_map": shards | changes}))
        with refused(reason):
            weights.load(tmp_path)


def test_the_streaming_writer_gives_the_canonical_bytes_or_no_file(tmp_path):
    entries, path = [Entry("b", "F16", (3,)), Entry("a", "I8", ())], tmp_path / "out"
    with safetensors_file.Writer(path, entries, {"c": "b"}) as writer:
        writer.put("b", f32(3), start=2)
        writer.put("a", np.array(7, np.int8))
        writer.put("b", f32(1, 2))
    half = np.array([1, 2, 3], np.float16)
    assert path.read_bytes() == weights.to_bytes({"a": np.array(7, np.int8), "b": half, "c": half})
    with (
        pytest.raises(ValueError, match="b was not written"),
        safetensors_file.Writer(path, entries) as writer,
    ):
        writer.put("a", np.array(7, np.int8))
    assert not path.exists()


def burnpack_parts(data):
    magic, version, length = struct.unpack_from("<IHI", data)
    assert (magic, version) == (0x4255524E, 1)
    return cbor2.loads(data[10 : 10 + length]), data[-(-(10 + length) // 256) * 256 :]


def test_burnpack_follows_burns_layout_and_keeps_its_ids_and_scalars():
    tensors = {
        "w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], "param_id": 2**63 + 5},
        "flags": {"dtype": "Bool", "shape": [1], "data_offsets": [256, 257]},
    }
    header = cbor2.dumps({"tensors": tensors, "metadata": {"by": "burn"}, "scalars": {"step": {"Int": 4}}})
    start = (struct.pack("<IHI", 0x4255524E, 1, len(header)) + header).ljust(256, b"\0")
    loaded = weights.load(start + f32(1, 2).tobytes().ljust(256, b"\0") + b"\1")
    assert contents(loaded) == contents({"w": f32(1, 2), "flags": np.array([True])})
    document, data = burnpack_parts(weights.to_bytes(weights.to_bytes(loaded), "bpk"))
    assert document["tensors"]["w"] == tensors["w"] | {"data_offsets": [256, 264]}
    assert (document["scalars"], document["metadata"]["by"]) == ({"step": {"Int": 4}}, "burn")
    assert data == b"\1".ljust(256, b"\0") + f32(1, 2).tobytes()


@pytest.mark.skipif(not MNIST, reason="set P2PD_BURN_MNIST to the path of Burn's own MNIST model")
def test_a_file_written_by_burn_survives_every_format():
    model = original = weights.load(MNIST)
    assert (len(model), model.size, model["fc1.weight"].shape) == (18, 260_810, (1600, 128))
    assert model["fc1.weight"].sum(dtype=np.float64) == pytest.approx(-5659.99, abs=0.005)
    for format in FORMATS:
        model = weights.load(weights.to_bytes(model, format))
        assert contents(model) == contents(original)
    assert model.metadata == original.metadata
