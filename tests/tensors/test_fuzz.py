"""Damaged input is refused or read faithfully, and never crashes a decoder.

For a longer search, on fresh seeds: P2PD_FUZZ_EXAMPLES=5000 pytest tests/tensors/test_fuzz.py
"""

import copy
import json
import os
import struct

import cbor2
import msgpack
import numpy as np
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from p2pd import P2pdError, weights
from p2pd.core.descriptor import Descriptor
from p2pd.core.errors import Refusal
from p2pd.tensors.dtypes import COMMON_NAMES
from tests.tensors.support import contents, f32, safetensors_bytes, seeded

EXAMPLES = os.environ.get("P2PD_FUZZ_EXAMPLES")
fuzz = settings(seeded, max_examples=int(EXAMPLES or 120), derandomize=not EXAMPLES)

MODEL = weights.Tensors(
    {"w": f32(1, 2, 3, 4).reshape(2, 2), "n": np.array(7), "none": f32(), "on": np.array([True])},
    {"tied": "w"},
    {"burn.param_ids": '{"w":5}', "burn.scalars": cbor2.dumps({"step": {"Int": 4}}).hex()},
)
WORDS = st.sampled_from(
    [
        *COMMON_NAMES,
        *MODEL,
        *MODEL.metadata,
        *("dtype", "shape", "data_offsets", "param_id", "metadata", "__metadata__", "scalars", "format"),
        *("p2pd.ties", "p2pd.version", "head", "base_head", "f" * 64, "", "{}", '{"w":"w"}', '{"x":"n"}'),
    ]
)
EDGES = st.sampled_from([0, 1, 2, 4, 8, 16, 24, 25, 256, 512, -1, 2**31, 2**32, 2**59, 2**63, 2**64 - 1])
PLAIN = st.none() | st.booleans() | EDGES | st.floats() | WORDS | st.text(max_size=4)
ONLY_JSON = st.sampled_from([10**30, "\ud800"])
ONLY_BINARY = st.binary(max_size=16)
ONLY_CBOR = st.builds(cbor2.CBORTag, st.integers(0, 40) | st.integers(256, 261), PLAIN | ONLY_BINARY)


def values(leaves):
    leaves = PLAIN | leaves
    return leaves | st.lists(EDGES | leaves, max_size=3) | st.dictionaries(WORDS, leaves, max_size=2)


def places(node):
    for key, child in list(node.items() if isinstance(node, dict) else enumerate(node)):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


@st.composite
def edited(draw, document, leaves):
    """A few parts replaced, removed, renamed or copied, so that the damage gets past the syntax."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(0, 2))):
        found = list(places(document)) or [({"w": 0}, "w")]
        node, key = found[draw(st.integers(0, len(found) - 1))]
        edit = draw(st.sampled_from(["replace", "nudge", "remove", "rename", "copy", "add"]))
        if edit == "remove":
            del node[key]
        elif edit == "nudge" and type(node[key]) is int:
            node[key] = draw(EDGES)
        elif edit in ("replace", "nudge") or isinstance(node, list):
            node[key] = draw(values(leaves))
        elif edit == "add":
            node[draw(WORDS | st.text(max_size=2))] = draw(values(leaves))
        else:
            node[draw(WORDS)] = node.pop(key) if edit == "rename" else node[key]
    return document


@st.composite
def spliced(draw, files):
    """Half of the files also have a few bytes overwritten, added or lost."""
    data = bytearray(draw(files))
    if draw(st.booleans()):
        start = draw(st.integers(0, len(data)))
        patch = draw(st.binary(max_size=4))
        data[start : start + draw(st.sampled_from([len(patch), len(patch), 0, 9]))] = patch
    return bytes(data)


def safetensors_files():
    good = weights.to_bytes(MODEL)
    end = 8 + int.from_bytes(good[:8], "little")
    return edited(json.loads(good[8:end]), ONLY_JSON).map(lambda table: safetensors_bytes(table, good[end:]))


def burnpack_files():
    good = weights.to_bytes(MODEL, "burnpack")
    end = 10 + struct.unpack_from("<I", good, 6)[0]

    def file(document):
        header = cbor2.dumps(document)
        start = b"NRUB" + struct.pack("<HI", 1, len(header)) + header
        return start + bytes(-len(start) % 256) + good[end + -end % 256 :]

    return edited(cbor2.loads(good[10:end]), ONLY_BINARY | ONLY_CBOR).map(file)


def read_faithfully(data, format):
    """The tensors, which every later step must then cope with; or None, after a refusal."""
    try:
        tensors = weights.load(data, format)
    except Refusal:
        return None
    assert weights.describe(data, format, chunk_bytes=8).length == len(data)
    assert contents(weights.load(weights.to_bytes(tensors, format), format)).keys() == tensors.keys()
    for other in ("safetensors", "burnpack"):
        try:
            saved = weights.to_bytes(tensors, other)
        except P2pdError:
            continue
        assert contents(weights.load(saved, other)) == contents(tensors)
    return tensors


@fuzz
@given(spliced(safetensors_files()))
def test_what_we_take_for_safetensors_the_library_reads_alike(data):
    if (tensors := read_faithfully(data, "safetensors")) is not None:
        theirs = {path: bytes(fields["data"]) for path, fields in safetensors.deserialize(data)}
        assert theirs == {path: array.tobytes() for path, array in tensors.stored.items()}


@fuzz
@given(spliced(burnpack_files()))
def test_burnpack(data):
    read_faithfully(data, "burnpack")


@fuzz
@given(spliced(edited(msgpack.unpackb(weights.to_bytes(MODEL, "msgpack")), ONLY_BINARY).map(msgpack.packb)))
def test_msgpack(data):
    read_faithfully(data, "msgpack")


@fuzz
@given(
    spliced(edited(json.loads(weights.to_bytes(MODEL, "json")), ONLY_JSON).map(json.dumps).map(str.encode))
)
def test_json(data):
    read_faithfully(data, "json")


DESCRIPTOR = weights.describe(weights.to_bytes(MODEL), head="a" * 64, chunk_bytes=256)


@fuzz
@given(spliced(edited(msgpack.unpackb(DESCRIPTOR.encode()), ONLY_BINARY).map(msgpack.packb)))
def test_a_descriptor_is_refused_or_covers_its_file_and_keeps_its_id(data):
    try:
        found = Descriptor.decode(data)
    except Refusal:
        return
    ends = [start + chunk.length for start, chunk in zip(found.offsets, found.chunks, strict=True)]
    assert [0, *ends] == [*found.offsets, found.length]
    assert Descriptor.decode(found.encode()).id == found.id
    assert (found == DESCRIPTOR) == (found.id == DESCRIPTOR.id)
