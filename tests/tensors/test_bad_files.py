import gzip
import io
import json
import os
import struct
import zipfile

import cbor2
import numpy as np
import pytest
import torch

from p2pd import P2pdError, weights
from p2pd.tensors.recognise import EXTENSIONS
from tests.tensors.support import FORMATS, contents, f32, refused, safetensors_bytes

MODEL = {"w": np.arange(40, dtype=np.float32), "n": np.array(3)}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"


def stored(folder, format, data):
    path = folder / f"model{EXTENSIONS[format][0]}"
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_says_so(tmp_path, format):
    data = weights.to_bytes(MODEL, format)
    for length in (9, len(data) // 2, len(data) - 4):
        with pytest.raises(P2pdError, match=r"model.*(is|file is) truncated"):
            weights.load(stored(tmp_path, format, data[:length]))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("data", "reason"), [(POINTER, "lfs_pointer"), (b"<!DOCTYPE html><html>", "web_page"), (b"", "truncated")]
)
def test_what_a_failed_download_leaves_is_named(tmp_path, format, data, reason):
    with refused(reason):
        weights.load(stored(tmp_path, format, data))


@pytest.mark.parametrize("format", FORMATS)
def test_a_wrong_extension_is_named(tmp_path, format):
    data = weights.to_bytes(MODEL, format)
    for other in set(FORMATS) - {format}:
        with refused("wrong_extension", f"should be {other}"):
            weights.load(stored(tmp_path, other, data))


def test_a_header_length_that_looks_like_a_pickle_is_still_safetensors():
    assert len(weights.load(safetensors_bytes("{}".ljust(0x0280)))) == 0


def tensor(start, end, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("table", "reason", "words"),
    [
        ({"a": tensor(0, 8, (2,)), "b": tensor(4, 8)}, "bad_layout", "a and b overlap"),
        ({"a": tensor(2, 6)}, "bad_layout", "misaligned"),
        ({"a": tensor(0, 8)}, "bad_layout", "takes 4 bytes"),
        ({"a": tensor(0, 0)}, "bad_layout", "takes 4 bytes"),
        ({"a": tensor(8, 4)}, "bad_layout", "offsets"),
        ({"a": tensor(-4, 0)}, "bad_layout", "offsets"),
        ({"a": tensor(0, 4)}, "bad_layout", "4 bytes of the file belong to no tensor"),
        ({"a": tensor(0, 4 << 30, (1 << 30,))}, "truncated", "4,294,967,"),
        ({"a": tensor(0, 0, (0, 2**62, 2**62))}, "too_large", "impossible shape"),
        ({"a": tensor(0, 8, (2.0,))}, "malformed", "shape"),
        ({"a": tensor(0, 8, dtype="C64")}, "unsupported_dtype", "C64"),
        ({"a": tensor(0, 8, (2,)) | {"\ud800": 1}}, "malformed", "unknown field"),
        ({"a": tensor(0, 8, (2,)), "b": tensor(4, 4, (0,))}, "bad_layout", "b lies inside another"),
        ({"a": tensor(0, 8, dtype=" F64")}, "unsupported_dtype", "` F64`"),
        ("".join(character + "\0" for character in "{}"), "malformed", "JSON"),
        ({"\ud800": tensor(0, 8, (2,))}, "malformed", "Unicode"),
        ('{"a": 1, "a": 2}', "malformed", "twice"),
        ('{"a":' + "[" * 100_000, "malformed", "JSON"),
        ({"__metadata__": {"n": 1}}, "malformed", "text"),
        ({"__metadata__": {"p2pd.version": "2"}}, "unknown_version", "Upgrade"),
        ({"__metadata__": {"p2pd.version": "1", "p2pd.ties": '{"b":"a"}'}}, "bad_layout", "not stored"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_header_is_refused_before_any_tensor_is_read(table, reason, words):
    with refused(reason, words):
        weights.load(safetensors_bytes(table, bytes(8)))


@pytest.mark.parametrize("data", [(5 << 30).to_bytes(8, "little") + b"{}", b"NRUB\1\0\xff\xff\xff\xff"])
def test_a_header_that_claims_gigabytes_is_refused(data):
    with refused("too_large", "claims"):
        weights.load(data)


@pytest.mark.parametrize(
    ("version", "tensors", "reason", "words"),
    [
        (2, {}, "unknown_version", "version 2"),
        (1, {"a": tensor(4, 8)}, "bad_layout", "no multiple of 256"),
        (1, {"a": tensor(0, 4), "b": tensor(0, 4)}, "bad_layout", "overlap"),
        (1, {"a": tensor(0, 4) | {"param_id": -1}}, "malformed", "param_id"),
        (1, [], "malformed", "no tensors"),
    ],
)
def test_a_bad_burnpack_is_refused(version, tensors, reason, words):
    header = cbor2.dumps({"tensors": tensors})
    with refused(reason, words):
        weights.load((b"NRUB" + struct.pack("<HI", version, len(header)) + header).ljust(512, b"\0"))


@pytest.mark.parametrize(
    ("dtype", "data", "reason"),
    [
        ("F32", [1, 2], "bad_layout"),
        ("F32", ["1"], "malformed"),
        ("F32", [None], "malformed"),
        ("I8", [1.5], "malformed"),
        ("I8", [200], "overflow"),
        ("U8", [-1], "overflow"),
        ("F16", [1e6], "overflow"),
    ],
)
def test_json_values_must_fit_their_tensor(dtype, data, reason):
    document = {"format": "p2pd-json", "tensors": {"w": {"dtype": dtype, "shape": [1], "data": data}}}
    with refused(reason, "w"):
        weights.load(json.dumps(document).encode())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_survives_an_editor(encoding):
    text = json.dumps(json.loads(weights.to_bytes(MODEL, "json")), indent=2, sort_keys=True)
    assert contents(weights.load(text.replace("\n", "\r\n").encode(encoding))) == contents(MODEL)


def test_a_gzip_that_expands_past_the_limit_is_refused():
    with refused("too_large", "1.0 MB", "--max-expanded"):
        weights.load(gzip.compress(b" " * 5_000_000), "json.gz", max_expanded_bytes=1_000_000)


def test_a_torch_file_that_expands_past_the_limit_is_refused(tmp_path):
    plain = zipfile.ZipFile(io.BytesIO(weights.to_bytes({"w": np.ones(500_000, np.float32)}, "torch")))
    with zipfile.ZipFile(tmp_path / "deflated.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in plain.namelist():
            archive.writestr(name, plain.read(name))
    assert weights.load(tmp_path / "deflated.pt")["w"].sum() == 500_000
    torch.save({"w": torch.zeros(1).expand(1 << 40)}, tmp_path / "strided.pt")
    for name in ("deflated.pt", "strided.pt"):
        with refused("too_large"):
            weights.load(tmp_path / name, max_expanded_bytes=1_000_000)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_wants_to_run_code_does_not(tmp_path, zipped):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": Intruder()}, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    with refused("unsafe_pickle", "mkdir"):
        weights.load(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("format", FORMATS)
def test_a_value_that_overflows_half_precision_leaves_the_old_file(tmp_path, format):
    path = stored(tmp_path, format, b"old")
    with refused("overflow", "z holds 70000"):
        weights.save({"a": f32(1), "z": f32(1, 70_000)}, path, precision="half", force=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("format", FORMATS)
def test_damage_anywhere_gives_a_refusal_or_tensors_but_no_crash(format):
    rng, good, refusals = np.random.default_rng(4), weights.to_bytes(MODEL, format), 0
    for _ in range(120):
        data = bytearray(good)
        data[rng.integers(min(len(good), 500))] = rng.integers(256)
        try:
            weights.to_bytes(weights.load(data, format))
        except P2pdError:
            refusals += 1
    assert refusals
