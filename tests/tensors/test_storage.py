import json

import numpy as np
import pytest
from pydantic import ValidationError

from p2pd import weights
from p2pd.core.canonical import pack
from p2pd.tensors.exchange import screen_base
from p2pd.tensors.storage import Binding, Component, Layout, Storage
from tests.tensors.support import ROOT, contents, f32, refused

FILE = {"name": "file", "length": 1024}


def component(offset=0, length=16, dtype="F32", id=None, resource=FILE):
    return {"id": id, "resource": resource, "offset": offset, "length": length, "dtype": dtype}


def storage(*components):
    return {"components": components}


def binding(name="w", offset=0, **changes):
    plain = {
        "names": (name,),
        "role": "parent",
        "access": "read",
        "weight": False,
        "shape": (4,),
        "dtype": "F32",
    }
    return plain | {"storage": storage(component(offset))} | changes


VALUES, SCALES = component(0, 32, "U8", "values"), component(32, 4, "F32", "scales")
CONTRACT = {
    "shape": (8, 8),
    "dtype": "F16",
    "pieces": ({"id": "values", "dtype": "U8", "length": 32}, {"id": "scales", "dtype": "F32", "length": 4}),
}
PACKED = binding(weight=True, shape=(8, 8), dtype="F16", storage=storage(VALUES, SCALES), contract=CONTRACT)
OUTPUT = {"role": "output", "access": "write"}


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        (Component, component(length=0), "zero length"),
        (Component, component(2**64 - 4, 8, resource={"name": "all", "length": 2**64 - 1}), "past 2^64"),
        (Component, component(1012), "past the 1024 of its resource"),
        (Component, component(offset=2), "offset 2 is no multiple"),
        (Component, component(length=6), "length 6 is no multiple"),
        (Component, component(dtype="F31"), "no element type"),
        (Component, component() | {"colour": 1}, "Extra inputs"),
        (Storage, storage(), "at least 1"),
        (Storage, storage(VALUES, component(32)), "needs an id"),
        (Storage, storage(VALUES, SCALES | {"id": "values"}), "unique"),
        (Storage, storage(VALUES, SCALES | {"offset": 28}), "values and scales overlap"),
        (Storage, storage(VALUES, SCALES | {"resource": FILE | {"length": 99}}), "two lengths"),
        (Binding, PACKED | {"storage": storage(VALUES)}, "has the components ['values']"),
        (Binding, PACKED | {"storage": storage(VALUES, SCALES | {"length": 8})}, "scales is 8 bytes"),
        (Binding, PACKED | {"storage": storage(VALUES, SCALES | {"dtype": "F16"})}, "4 bytes of F16"),
        (Binding, PACKED | {"shape": (4, 16)}, "contract says F16 [8, 8]"),
        (Binding, PACKED | {"dtype": "F32"}, "contract says F16 [8, 8]"),
        (Binding, PACKED | {"weight": False}, "only a weight"),
        (Binding, PACKED | {"weight": False, "contract": None}, "only a weight"),
        (Binding, PACKED | {"contract": None}, "needs a contract"),
        (Binding, binding(dtype="I32"), "stored as F32"),
        (Binding, binding(shape=(5,)), "takes 20 bytes, but 16"),
        (Binding, binding(access="write"), "input must be readable"),
        (Binding, binding(role="output"), "output must be writable"),
        (Layout, {"bindings": (binding("a"), binding("b", 12, role="candidate"))}, "a and b overlap"),
        (Layout, {"bindings": (binding("a", **OUTPUT), binding("b", 8, role="base"))}, "a and b overlap"),
        (Layout, {"bindings": (binding("a"), binding("b", 8, **OUTPUT))}, "a and b overlap"),
        (Layout, {"bindings": (binding("a"), binding("a", 16))}, "a is bound twice"),
        (Layout, {"bindings": (), "version": 2}, "version"),
    ],
)
def test_an_invalid_value_can_be_neither_made_nor_decoded(kind, fields, words):
    with pytest.raises(ValidationError) as caught:
        kind(**fields)
    assert words in str(caught.value)
    with refused("malformed", words):
        kind.decode(pack(fields))


def test_components_have_one_order_and_report_their_resources_and_bytes():
    elsewhere = component(0, 64, id="codebook", resource={"name": "another", "length": 64})
    first, second = (
        Storage(**storage(SCALES, elsewhere, VALUES)),
        Storage(**storage(VALUES, SCALES, elsewhere)),
    )
    assert first.encode() == second.encode()
    assert [each.id for each in first.components] == ["codebook", "values", "scales"]
    assert [each.name for each in first.resources] == ["another", "file"]
    assert first.total_bytes == 100


def test_a_valid_layout_survives_encoding_and_cannot_be_changed():
    tied = binding(offset=48, names=("embedding", "head"))
    layout = Layout(bindings=(PACKED, tied, binding("w", 64, **OUTPUT)))
    assert Layout.decode(layout.encode()) == layout
    with pytest.raises(ValidationError, match="frozen"):
        layout.bindings[0].shape = (1,)


def nf4(nested=False):
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [4, 64]}
    state |= {"nested_blocksize": 256} if nested else {}
    second = {"l.weight.nested_absmax": f32(1), "l.weight.nested_quant_map": np.ones(256, np.float32)}
    return (second if nested else {}) | {
        "l.weight": np.zeros((128, 1), np.uint8),
        "l.weight.absmax": np.ones(4, np.uint8 if nested else np.float32),
        "l.weight.quant_map": np.ones(16, np.float32),
        "l.weight.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(state).encode(), np.uint8),
    }


def awq():
    return dict(weights.load(ROOT / "tests/fixtures/awq-tiny"))


LAYER = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("model", "path", "value"),
    [
        (nf4, "l.weight", np.zeros(127, np.uint8)),
        (nf4, "l.weight.absmax", np.ones(4, np.float16)),
        (nf4, "l.weight.quant_map", None),
        (nf4, "l.weight.quant_state.bitsandbytes__nf4", np.frombuffer(b'{"shape":[1]}', np.uint8)),
        (lambda: nf4(nested=True), "l.weight.nested_absmax", None),
        (awq, f"{LAYER}.qzeros", None),
        (awq, f"{LAYER}.qzeros", np.zeros((4, 15), np.int32)),
        (awq, f"{LAYER}.qweight", np.zeros((256, 16), np.float32)),
        (awq, f"{LAYER}.scales", np.zeros((3, 128), np.float16)),
    ],
)
def test_a_quantised_base_must_keep_its_contract(tmp_path, model, path, value):
    screen_base(weights.save(model(), tmp_path / "good"))
    damaged = {name: array for name, array in (model() | {path: value}).items() if array is not None}
    with refused("bad_layout", "l.weight" if path.startswith("l.") else LAYER):
        screen_base(weights.save(damaged, tmp_path / "bad"))


def test_half_precision_leaves_an_nf4_weight_whole():
    half = weights.load(weights.to_bytes(nf4() | {"norm": f32(1)}, precision="half"))
    assert contents(half) == contents(nf4() | {"norm": np.ones(1, np.float16)})
    assert half.precision == "half"


@pytest.mark.parametrize(
    ("model", "path"),
    [(nf4, "l.weight"), (nf4, "l.weight.absmax"), (awq, f"{LAYER}.qweight"), (awq, f"{LAYER}.scales")],
)
def test_a_merge_moves_the_dense_tensors_of_a_quantised_model_and_no_component(model, path):
    base, trained = (model() | {"norm": f32(value)} for value in (0, 2))
    assert contents(weights.merge(base, [(trained, 1)])) == contents(trained)
    with refused("quantized_weight", path):
        weights.merge(base, [(trained | {path: base[path] + 1}, 1)])
