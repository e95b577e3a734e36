import numpy as np
import pytest
import torch
from torch import nn

from p2pd import weights
from p2pd.tensors.inventory import layout_hash, require_same, schema_hash
from tests.tensors.support import contents, f32, refused, spec


def linear(inputs=4, outputs=2):
    return nn.ModuleDict({"linear": nn.Linear(inputs, outputs)})


def test_a_linear_layer_has_two_tensors_and_ten_scalars():
    for model in (linear(), linear().state_dict(), weights.to_bytes(linear())):
        found = weights.inventory(model)
        assert [(s.path, s.kind, s.shape) for s in found.specs] == [
            ("linear.bias", "float", (2,)),
            ("linear.weight", "float", (2, 4)),
        ]
        assert found.counts == {"linear.bias": 2, "linear.weight": 8}
        assert (found.tensor_count, found.scalar_count) == (2, 10)


def test_kinds_are_float_int_and_bool():
    found = weights.inventory({"c": np.array(True), "b": np.arange(3), "a": f32(1)})
    assert [(s.path, s.kind) for s in found.specs] == [("a", "float"), ("b", "int"), ("c", "bool")]


def test_the_schema_hash_ignores_values_and_precision():
    models = (linear(), linear(), linear().bfloat16(), linear().state_dict())
    assert len({weights.inventory(model).schema_hash for model in models}) == 1


def test_the_schema_hash_covers_path_kind_and_shape():
    specs = [spec("a", 2, 3), spec("b", 2, 3), spec("a", 3, 2), spec("a", 2, 3, kind="int", role="frozen")]
    assert len({schema_hash([each]) for each in specs}) == 4


def test_the_layout_hash_covers_exchanged_tensors_in_path_order():
    exchanged = [spec("a", 2), spec("b", 3, role="buffer")]
    others = [spec("c", 4, role="frozen"), spec("d", 2, tied_to="a"), spec("n", kind="int", role="frozen")]
    assert layout_hash([*others, *reversed(exchanged)]) == layout_hash(exchanged)
    assert layout_hash([spec("a", 2), spec("b", 1, 3)]) != layout_hash(exchanged)
    assert layout_hash([spec("a", 2), spec("c", 3)]) != layout_hash(exchanged)


@pytest.mark.parametrize(
    ("actual", "words"),
    [
        ([spec("b", 3)], "a is missing."),
        ([spec("a", 2), spec("b", 3), spec("c")], "c is not expected."),
        ([spec("a", 5), spec("b", 4)], "a has the shape [5], but [2] is expected; 1 more differs."),
        ([spec("a", 2, kind="int"), spec("b", 3)], "a is int, but float is expected"),
        ([spec("a", 2, role="frozen"), spec("b", 3)], "a is frozen, but trainable is expected"),
    ],
)
def test_a_mismatch_names_the_first_path(actual, words):
    with refused("tensor_mismatch", words):
        require_same([spec("a", 2), spec("b", 3)], actual)


def test_flatten_gives_float32_in_path_order():
    model = {"b": np.array([[3, 4]], np.float16), "a": np.array([1.0, 2.0]), "steps": np.array(9)}
    flat, found = weights.flatten(model), weights.inventory(model)
    assert flat.values.dtype == np.float32
    assert flat.values.tolist() == [1, 2, 3, 4]
    assert (flat.schema_hash, flat.layout_hash) == (found.schema_hash, found.layout_hash)
    target = {path: np.zeros_like(array) for path, array in model.items()} | {"steps": np.array(9)}
    weights.restore(target, flat)
    assert contents(target) == contents(model)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_restore_keeps_device_dtype_and_requires_grad(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    source, target = (nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)) for _ in range(2))
    source(torch.randn(5, 4))
    target.to(device, torch.bfloat16)
    for model in (source, target):
        model[0].bias.requires_grad_(False)
    weight, bias = target[0].weight, target[0].bias.clone()
    weights.restore(target, weights.flatten(source))
    assert target[0].weight is weight
    assert (weight.device.type, weight.dtype, weight.requires_grad) == (device, torch.bfloat16, True)
    assert torch.equal(weight.cpu(), source[0].weight.bfloat16())
    assert torch.equal(target[1].running_mean.cpu(), source[1].running_mean.bfloat16())
    assert torch.equal(target[0].bias, bias)
    assert not target[0].bias.requires_grad


@pytest.mark.parametrize("field", ["schema_hash", "layout_hash", "value_count"])
def test_restore_refuses_by_name_with_expected_and_actual(field):
    model = linear()
    before, good = weights.to_bytes(model), weights.flatten(linear())
    wrong = {"values": good.values[:9]} if field == "value_count" else {field: "f" * 64}
    expected, actual = (10, 9) if field == "value_count" else (getattr(good, field), "f" * 64)
    with refused(field, f"expected {expected}, actual {actual}"):
        weights.restore(model, weights.Flat(**vars(good) | wrong))
    assert weights.to_bytes(model) == before


def test_restore_changes_nothing_when_a_late_value_overflows():
    model, flat = linear().half(), weights.flatten(linear())
    before = weights.to_bytes(model)
    flat.values[-1] = 1e6
    with refused("overflow", "linear.weight"):
        weights.restore(model, flat)
    assert weights.to_bytes(model) == before


def test_restore_refuses_views_of_a_file():
    with refused("read_only"):
        weights.restore(weights.load(weights.to_bytes(linear())), weights.flatten(linear()))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (7, "not_a_model"),
        ({"epoch": 3}, "not_a_model"),
        ({"z": torch.zeros(1, dtype=torch.complex64)}, "unsupported_dtype"),
        ({"z": np.zeros(1, complex)}, "unsupported_dtype"),
        ({"m": torch.zeros(1, device="meta")}, "unsupported_model"),
        ({0: f32(1)}, "malformed"),
    ],
)
def test_what_is_no_model_is_refused(model, reason):
    with refused(reason):
        weights.inventory(model)
