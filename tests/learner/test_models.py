"""What the founder makes of a model's configuration, its stored names and its layers."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from p2pd.core.errors import UsageError
from p2pd.learner.builtin.models import base_model, empty_model, files_in
from p2pd.learner.builtin.placement import place
from p2pd.learner.quantized.awq import AwqLinear
from tests.learner import zoo
from tests.learner.rank_scenarios import new_trainer
from tests.learner.support import (
    configure,
    edit,
    first_model,
    logits,
    random_awq,
    randomize_adapters,
    saved,
    tokens,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def founded(tmp_path):
    def found(name, **run):
        return first_model(zoo.checkpoint(name, tmp_path / "source"), tmp_path / "base", **run)

    return found


def adapted(model):
    return {path for path, module in model.get_base_model().named_modules() if hasattr(module, "lora_A")}


def leaves(paths):
    return {path.rpartition(".")[2] for path in paths}


@pytest.mark.parametrize("infinity", [{"__float__": "Infinity"}, math.inf], ids=["tagged", "bare"])
def test_infinity_in_a_configuration(tmp_path, infinity):
    source = zoo.checkpoint("mamba2", tmp_path / "source")
    configure(source, time_step_limit=[0.0, infinity])
    assert list(first_model(source, tmp_path / "base").config.time_step_limit) == [0.0, math.inf]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_checkpoint_with_layer_norms_trains_in_bfloat16(tmp_path, dtype):
    source = saved(zoo.build("gpt_neox").to(dtype), tmp_path / "source")
    model = first_model(source, tmp_path / "base", adapter={})
    expected = zoo.load("gpt_neox", source, dtype=torch.float32)(tokens(), labels=tokens()).loss.item()
    loss = new_trainer(model, torch.device("cpu"), precision="bf16").step([tokens()])
    assert loss == pytest.approx(expected, abs=0.02)


def test_a_configuration_chooses_no_code_and_no_other_file():
    settings = json.loads(zoo.build("llama").config.to_json_string()) | {
        "auto_map": {"AutoConfig": "evil.Config"},
        "attn_implementation": "someone/kernel",
        "_attn_implementation": "someone/kernel",
        "configuration_files": ["config.4.0.0.json"],
    }
    model = empty_model(settings)
    assert (type(model).__name__, model.config._attn_implementation) == ("LlamaForCausalLM", "sdpa")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "vit"}, "`vit` is no causal language model.*decoder-only"),
        ({"model_type": "bart"}, "an encoder with a decoder.*decoder-only"),
        ({"model_type": "t5gemma2"}, "an encoder with a decoder"),
        ({"model_type": "next_year"}, "does not know the model type `next_year`.*upgrade transformers"),
        ({"model_type": "own", "auto_map": {}}, "code of its own.*converted"),
        ({"model_type": "\x1b[2J"}, r"`\\x1b\[2J`"),
        ({"d_model": 768}, "names no `model_type`"),
        ({"model_type": "gemma3", "text_config": 7}, "cannot build"),
    ],
)
def test_an_unsupported_model_is_named_with_a_remedy(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UsageError, match=message):
        first_model(str(tmp_path), tmp_path / "base")


@pytest.mark.parametrize(("file", "remedy"), [("adapter_config.json", "`checkpoint`"), ("q4.gguf", "GGUF")])
def test_a_folder_of_another_kind_is_named(tmp_path, file, remedy):
    (tmp_path / file).touch()
    with pytest.raises(UsageError, match=remedy):
        first_model(str(tmp_path), tmp_path / "base")


def test_a_model_that_would_learn_to_copy_its_input_is_refused(tmp_path):
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    model = transformers.BartForCausalLM(transformers.BartConfig(vocab_size=256, **sizes))
    with pytest.raises(UsageError, match="scores each token against itself"):
        first_model(saved(model, tmp_path / "source"), tmp_path / "base")


def test_a_checkpoint_that_transformers_cannot_run_is_refused_before_the_genesis(tmp_path):
    source = zoo.checkpoint("qwen2_5_vl", tmp_path / "source")
    configure(source, text_config=zoo.DENSE | zoo.sections(16, 24, 24))  # too wide for its heads
    with pytest.raises(UsageError, match=r"vision-language checkpoint is not supported.*config\.json"):
        first_model(source, tmp_path / "base")


def test_four_bits_that_cannot_work_are_refused_before_the_genesis(tmp_path, founded):
    with pytest.raises(UsageError, match=r"no plain linear layer.*Remove `quantization`"):
        founded("falcon", adapter={}, model={"quantization": "nf4"})
    packed = zoo.load_in_4_bits("mamba", zoo.checkpoint("mamba", tmp_path / "dense"))
    with pytest.raises(UsageError, match=r"cannot be trained in 4 bits.*dense model"):
        first_model(saved(packed, tmp_path / "packed"), tmp_path / "other", adapter={})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mamba", {"in_proj", "x_proj"}),
        ("nemotron_h", {"in_proj", "q_proj", "k_proj", "v_proj", "o_proj"}),
        ("phimoe", {"q_proj", "k_proj", "v_proj", "o_proj"}),
    ],
)
def test_all_linear_leaves_out_what_peft_cannot_train(founded, name, expected):
    assert leaves(adapted(founded(name, adapter={}))) == expected


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe", "bamba"])
def test_all_linear_is_otherwise_what_a_script_gets_from_peft(founded, name):
    stock = get_peft_model(zoo.build(name), LoraConfig(target_modules="all-linear"))
    shapes = [
        {path: value.shape for path, value in model.state_dict().items()}
        for model in (founded(name, adapter={}), stock)
    ]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]], ids=str)
def test_a_vision_tower_gets_no_adapter(founded, targets):
    paths = adapted(founded("gemma3", adapter={"targets": targets}))
    assert len(paths) == (14 if targets == "all-linear" else 4)
    assert all(path.startswith("model.language_model.") for path in paths)


def test_a_target_that_would_learn_nothing_is_told(tmp_path, founded, caplog):
    assert leaves(adapted(founded("mamba", adapter={"targets": ["x_proj", "dt_proj"]}))) == {"x_proj"}
    assert "names `dt_proj`, where text cannot train an adapter" in caplog.text
    with pytest.raises(UsageError, match="nothing would be learnt"):
        first_model(str(tmp_path / "source"), tmp_path / "other", adapter={"targets": ["dt_proj"]})


def test_experts_are_targeted_under_their_stored_names(tmp_path, founded):
    model = founded("qwen3_moe", adapter={"targets": ["q_proj", "gate_proj", "up_proj"]})
    assert leaves(adapted(model)) == {"q_proj", "experts"}
    with pytest.raises(UsageError, match=r"fused experts.*Remove `dropout`"):
        first_model(str(tmp_path / "source"), tmp_path / "other", adapter={"dropout": 0.1})


def test_training_every_weight_leaves_the_vision_tower_out_of_the_rounds(founded):
    model = founded("mistral3")
    frozen = {path.split(".")[1] for path, each in model.named_parameters() if not each.requires_grad}
    assert frozen == {"vision_tower", "multi_modal_projector"}


def test_an_adapter_also_fits_the_language_model_alone_as_the_manual_says(tmp_path, founded):
    model = randomize_adapters(founded("qwen3_5", adapter={}))
    model.save_pretrained(tmp_path / "adapter")
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    assert type(text) is not type(model.get_base_model())
    loaded = PeftModel.from_pretrained(text, tmp_path / "adapter", key_mapping={"language_model.": ""})
    assert torch.allclose(logits(loaded), logits(model))


def test_protocol_1_gets_the_model_that_the_first_release_builds(tmp_path, caplog):
    sources = {name: zoo.checkpoint(name, tmp_path / name) for name in ("qwen3_5", "gemma3")}
    (tmp_path / "gemma3/preprocessor_config.json").write_text("{}")
    text, whole = (first_model(sources[name], tmp_path / f"{name}-base", protocol=1) for name in sources)
    assert type(text).__name__ == "Qwen3_5ForCausalLM"
    assert "holds only the language model" in caplog.text
    assert all(parameter.requires_grad for parameter in whole.parameters())
    assert not (tmp_path / "gemma3-base/preprocessor_config.json").exists()
    scripts = get_peft_model(zoo.build("gemma3"), LoraConfig(target_modules="all-linear"))
    assert adapted(first_model(sources["gemma3"], tmp_path / "lora", protocol=1, adapter={})) == adapted(
        scripts
    )


def test_a_checkpoint_that_has_lost_its_vision_tower_trains_as_text(tmp_path, caplog):
    def drop_tower(tensors):
        for name in [name for name in tensors if "visual" in name]:
            del tensors[name]

    model = first_model(edit(zoo.checkpoint("qwen3_5", tmp_path / "source"), drop_tower), tmp_path / "base")
    assert torch.allclose(logits(model), logits(zoo.build("qwen3_5")), atol=1e-5)
    assert "holds only the language model" in caplog.text


@pytest.mark.parametrize(
    ("source", "start"), [("qwen3_moe",) * 2, ("gemma3",) * 2, ("qwen3_5", "qwen3_5_text")]
)
def test_a_run_starts_from_weights_that_stock_transformers_saved(tmp_path, founded, source, start):
    tuned = randomize_adapters(zoo.build(start))
    model = founded(source, checkpoint=saved(tuned, tmp_path / "tuned"))
    assert torch.equal(logits(model), logits(tuned))


def test_a_run_starts_from_an_adapter_whose_vision_layers_learnt_nothing(tmp_path, founded):
    tuned = get_peft_model(zoo.build("gemma3"), LoraConfig(lora_alpha=16, target_modules="all-linear"))
    randomize_adapters(tuned.get_base_model().model.language_model)
    tuned.save_pretrained(tmp_path / "tuned")
    assert torch.equal(logits(founded("gemma3", adapter={}, checkpoint=tmp_path / "tuned")), logits(tuned))
    randomize_adapters(tuned).save_pretrained(tmp_path / "tuned")
    with pytest.raises(UsageError, match=r"vision_tower.*which the model lacks"):
        first_model(str(tmp_path / "source"), tmp_path / "other", tmp_path / "tuned", adapter={})


def packed_pair(name, kind, folder, chosen):
    """A checkpoint with the `chosen` stored weights in 4 bits, and a dense one of the same values."""
    dense, packed = (zoo.checkpoint(name, folder / each) for each in ("dense", "packed"))
    stored, rounded = load_file(Path(dense) / "model.safetensors"), {}

    def pack(tensors):
        for path in [path for path in stored if chosen(path) and stored[path].ndim == 2]:
            weight = tensors.pop(path)
            if kind == "awq":
                parts = random_awq(*weight.shape, 32)
                names = (path.removesuffix("weight") + end for end in ("qweight", "qzeros", "scales"))
                tensors |= zip(names, parts, strict=True)
                rounded[path] = AwqLinear(*parts).dense().float().contiguous()
            else:
                tensors[path], state = quantize_4bit(weight, quant_type="nf4")
                rounded[path] = dequantize_4bit(tensors[path], state)
                tensors |= {f"{path}.{end}": part.clone() for end, part in state.as_dict(packed=True).items()}

    edit(packed, pack)
    edit(dense, lambda tensors: tensors.update(rounded))
    nf4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    configure(packed, quantization_config=nf4 if kind == "nf4" else {"quant_method": "awq", "group_size": 32})
    return packed, dense


@pytest.mark.parametrize("kind", ["awq", "nf4"])
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_moe"])
def test_a_quantised_checkpoint_of_an_older_transformers(tmp_path, caplog, name, kind):
    """Each expert was a linear layer then, and a language model had no wrapper."""
    packed, dense = packed_pair(name, kind, tmp_path, lambda path: path.endswith("_proj.weight"))
    model = first_model(packed, tmp_path / "base", adapter={})
    place(model, torch.device("cpu"))
    assert torch.allclose(logits(model), logits(zoo.load(name, dense)), atol=1e-4)
    assert not model.get_decoder().layers[0].self_attn.q_proj.weight.is_floating_point()
    assert ("65 more weights as linear layers of their own" in caplog.text) == (name == "qwen3_moe")


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("experts.3.up_proj.scales", r"experts\.3\.up_proj"),
        ("experts.3.up_proj.", "gate_up_proj` do not fit together"),
        ("experts.3.", r"gate_up_proj` is .*\[10, "),
    ],
)
def test_a_damaged_expert_is_refused_by_name(tmp_path, lost, message):
    def lose(tensors):
        for name in [name for name in tensors if lost in name]:
            del tensors[name]

    packed, _ = packed_pair(
        "qwen3_moe", "awq", tmp_path, lambda path: ".experts." in path or "q_proj" in path
    )
    with pytest.raises(UsageError, match=message):
        first_model(edit(packed, lose), tmp_path / "base", adapter={})


def test_a_quantised_head_that_transformers_leaves_behind_is_left_behind(tmp_path):
    packed, _ = packed_pair("qwen3_next", "awq", tmp_path, lambda path: "q_proj" in path)
    extra = dict(
        zip(("mtp.fc.qweight", "mtp.fc.qzeros", "mtp.fc.scales"), random_awq(64, 64, 32), strict=True)
    )
    first_model(edit(packed, lambda tensors: tensors.update(extra)), tmp_path / "base", adapter={})
    assert not any("mtp" in path for path in base_model(files_in(tmp_path / "base")).state_dict())
    assert load_file(tmp_path / "base/model.safetensors").keys().isdisjoint(extra)
