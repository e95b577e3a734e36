import json
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from p2pd.core.errors import UsageError
from p2pd.learner.builtin.models import base_model, files_in
from p2pd.learner.builtin.placement import place
from p2pd.learner.builtin.tiny import tiny_tokenizer
from p2pd.learner.quantized.awq import AwqLinear
from p2pd.learner.quantized.checkpoint import quantize_nf4
from p2pd.learner.quantized.nf4 import Nf4Linear
from tests.learner import architectures
from tests.learner.support import AWQ_TINY, awq_folder, edit, first_model, random_awq, saved, tokens

LAYER = "model.layers.0.self_attn.q_proj"


def layers_of(model, kind):
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, kind)}


def stock_nf4(tmp_path, **settings):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    dense = saved(architectures.llama().bfloat16(), tmp_path / "dense")
    return AutoModelForCausalLM.from_pretrained(dense, quantization_config=config, device_map="cpu")


def test_awq_dequantises_as_autoawq_does(device):
    model, reference = base_model(files_in(AWQ_TINY)), load_file(AWQ_TINY / "reference.safetensors")
    place(model, device)
    layers = layers_of(model, AwqLinear)
    assert len(layers) == 14
    for path, layer in layers.items():
        assert torch.equal(
            layer.dense().cpu().view(torch.int16), reference[f"{path}.weight"].view(torch.int16)
        )
    logits = model(reference["input_ids"].to(device)).logits.cpu()
    assert torch.allclose(logits, reference["logits_dense_fp32"], atol=1e-4)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(64, 512), (5, 26)])
def test_nf4_dequantises_as_bitsandbytes_does(device, shape, dtype, nested):
    weight = torch.randn(shape, dtype=dtype, device=device)
    packed, state = quantize_4bit(weight, quant_type="nf4", compress_statistics=nested)
    # Casting the layer must not touch its scales.
    layer = Nf4Linear(packed, state).half()
    dense = layer.dense()
    assert torch.equal(dense, dequantize_4bit(packed, state))
    assert dense.dtype == dtype
    layer.uses_kernel = False
    torch.testing.assert_close(layer.dense(), dense)


def test_the_cpu_quantises_where_bitsandbytes_fails_on_the_device(monkeypatch, caplog):
    def only_on_the_cpu(weight, **options):
        if not weight.is_cpu:
            raise RuntimeError("libnvJitLink.so.13:\n cannot open shared object file")
        return quantize_4bit(weight, **options)

    monkeypatch.setattr("bitsandbytes.functional.quantize_4bit", only_on_the_cpu)
    model, found, expected = architectures.llama(), {}, {}
    quantize_nf4(model, found, torch.device("meta"), lambda _: True)
    quantize_nf4(model, expected, torch.device("cpu"), lambda _: True)
    assert f"{LAYER}.weight" in found
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    (warning,) = caplog.messages
    assert "bitsandbytes fails on meta: libnvJitLink.so.13: cannot open" in warning


@pytest.mark.parametrize("shape", [(6, 96), (5, 96), (7, 200), (3, 130)])
def test_nf4_blocks_may_span_rows(device, shape):
    packed, state = quantize_4bit(torch.randn(shape, device=device), quant_type="nf4")
    indexes = torch.cat([packed >> 4, packed & 15], dim=1).flatten().long()
    expected = state.code[indexes] * state.absmax.repeat_interleave(64)[: len(indexes)]
    assert torch.equal(Nf4Linear(packed, state).dense(), expected.view(shape))


@pytest.mark.parametrize("kind", ["awq", "nf4"])
def test_backward_is_right_and_keeps_no_dense_weight(device, kind):
    bias = torch.randn(32)
    if kind == "awq":
        layer = AwqLinear(*random_awq(32, 64, 16), bias).to(device)
    else:
        layer = Nf4Linear(*quantize_4bit(torch.randn(32, 64), quant_type="nf4"), bias).to(device)
    inputs = torch.randn(2, 3, 64, device=device, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        output = layer(inputs)
    expected = torch.nn.functional.linear(inputs, layer.dense().float(), bias.to(device))
    gradients = [torch.autograd.grad(each.square().sum(), inputs)[0] for each in (output, expected)]
    assert torch.allclose(output, expected, atol=1e-4)
    assert torch.allclose(*gradients, rtol=1e-4, atol=1e-3)
    assert {t.data_ptr() for t in kept} < {parameter.data_ptr() for parameter in layer.parameters()}
    assert not any(t.is_floating_point() for t in kept)


@pytest.mark.parametrize("group_size", [8, 32, -1])
def test_awq_with_bias_any_group_size_and_dense_layers(tmp_path, group_size):
    dense = architectures.llama()
    torch.nn.init.normal_(dense.get_submodule(LAYER).bias)
    dense.config.quantization_config = {"quant_method": "awq", "group_size": group_size, "version": "GEMM"}
    qweight, qzeros, scales = random_awq(64, 64, max(group_size, 0) or 64)

    def quantize_one(tensors):
        del tensors[f"{LAYER}.weight"]
        tensors |= {f"{LAYER}.qweight": qweight, f"{LAYER}.qzeros": qzeros, f"{LAYER}.scales": scales}

    model = first_model(edit(saved(dense, tmp_path / "source"), quantize_one), tmp_path / "base", adapter={})
    # Column `order[k]` of each eight lies in the k-th four bits of its word.
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7]).argsort()
    values, zeros = ((words[..., None] >> 4 * order & 15).flatten(1) for words in (qweight, qzeros))
    group = torch.arange(64) // (64 // len(scales))
    dense.get_submodule(LAYER).weight.data = ((values - zeros[group]) * scales[group]).T.float()
    assert len(layers_of(model, AwqLinear)) == 1
    assert torch.allclose(model(tokens()).logits, dense(tokens()).logits, atol=1e-5)


@pytest.mark.parametrize(
    "settings", [{}, {"bnb_4bit_use_double_quant": True}, {"bnb_4bit_quant_storage": torch.bfloat16}], ids=str
)
def test_a_ready_made_nf4_checkpoint_is_read_as_it_is(tmp_path, settings):
    stock = stock_nf4(tmp_path, **settings)
    stock.save_pretrained(tmp_path / "source", max_shard_size="30KB")
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    first_model(str(tmp_path / "source"), tmp_path / "base", adapter={})
    layers = layers_of(base_model(files_in(tmp_path / "base")), Nf4Linear)
    assert len(layers) == 14
    for path, layer in layers.items():
        weight = stock.get_submodule(path).weight
        assert torch.equal(layer.dense(), dequantize_4bit(weight.data, weight.quant_state))


def test_quantising_gives_the_bytes_that_stock_bitsandbytes_gives(tmp_path):
    expected = stock_nf4(tmp_path).state_dict()
    first_model(str(tmp_path / "dense"), tmp_path / "base", adapter={}, model={"quantization": "nf4"})
    base = load_file(tmp_path / "base/model.safetensors")
    assert base.keys() == expected.keys() - {"lm_head.weight"}
    assert all(torch.equal(value, expected[path]) for path, value in base.items())


@pytest.mark.parametrize(
    ("quantization", "run", "message"),
    [
        ({"quant_method": "gptq"}, {"adapter": {}}, "quantised with GPTQ"),
        ({"version": "gemv"}, {"adapter": {}}, "AWQ GEMV"),
        ({"bits": 8}, {"adapter": {}}, "8-bit AWQ"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, {"adapter": {}}, "8-bit format"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, {"adapter": {}}, "FP4"),
        ({"group_size": 128}, {"adapter": {}}, "groups of 64 inputs, but the configuration says 128"),
        ({}, {}, r"every weight.*AWQ.*\[adapter\]"),
        ({}, {"adapter": {"dora": True}}, "DoRA"),
        ({}, {"adapter": {"modules_to_save": ["q_proj"]}}, "`q_proj`, which is quantised"),
        ({}, {"adapter": {}, "model": {"quantization": "nf4"}}, "stored as AWQ"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(tmp_path, quantization, run, message):
    with pytest.raises(UsageError, match=message):
        first_model(awq_folder(tmp_path / "source", **quantization), tmp_path / "base", **run)


@pytest.mark.parametrize("fault", ["missing", "short", "float64"])
@pytest.mark.parametrize(
    "component",
    [
        "qweight",
        "qzeros",
        "scales",
        "weight",
        "weight.absmax",
        "weight.quant_map",
        "weight.quant_state.bitsandbytes__nf4",
    ],
)
def test_a_damaged_component_is_refused_by_name(tmp_path, component, fault):
    source = tmp_path / "source"
    if component.startswith("weight"):
        first_model("tiny", source, adapter={}, model={"quantization": "nf4"})
    else:
        awq_folder(source)

    def damage(tensors):
        value = tensors.pop(f"{LAYER}.{component}")
        if fault != "missing":
            tensors[f"{LAYER}.{component}"] = value[..., :-1].clone() if value.shape[-1] > 1 else value[:-1]
        if fault == "float64":
            tensors[f"{LAYER}.{component}"] = value.double()

    with pytest.raises(UsageError, match=LAYER):
        first_model(edit(source, damage), tmp_path / "base", adapter={})


def test_a_checkpoint_that_does_not_fit_its_configuration(tmp_path):
    source = Path(awq_folder(tmp_path / "source"))
    config = json.loads((source / "config.json").read_text())
    for number, (change, message) in enumerate(
        (
            (
                {"intermediate_size": 512},
                r"down_proj` is stored as \[128, 256\], but the model needs \[128, 512\]",
            ),
            ({"num_hidden_layers": 1}, r"layers\.1.* no linear layer"),
            ({"num_hidden_layers": 3}, r"has no `model\.layers\.2"),
            ({"attention_bias": True}, r"has no `.*proj\.bias`"),
        )
    ):
        (source / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(UsageError, match=message):
            first_model(str(source), tmp_path / str(number), adapter={})
