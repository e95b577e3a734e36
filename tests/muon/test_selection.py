import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from p2pd.learner.muon import ShardedMuon
from tests.muon.support import HIDDEN, net

PROJECTIONS = ["down_proj", "gate_proj", "up_proj", "k_proj", "o_proj", "q_proj", "v_proj"]


def chosen(model, **options):
    return [entry.id for entry in ShardedMuon(model, **options).manifest.parameters if entry.selected]


def llama(kind=transformers.LlamaForCausalLM, **options):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(transformers.LlamaConfig(vocab_size=16, **sizes, **options))


def test_the_default_is_the_trainable_hidden_matrices():
    model = net("cpu")
    model.pos_embed = nn.Parameter(torch.zeros(4, 10))
    model.ensemble = nn.Parameter(torch.zeros(4, 10))
    model.kernel = nn.Parameter(torch.zeros(4, 3, 2))
    assert chosen(model) == sorted([*HIDDEN, "ensemble"])


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", [transformers.LlamaForCausalLM, transformers.LlamaForSequenceClassification])
def test_a_transformers_model_keeps_its_embeddings_and_head_for_adamw(kind, tied):
    assert [name.split(".")[-2] for name in chosen(llama(kind, tie_word_embeddings=tied))] == PROJECTIONS


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_a_and_b_are_selected_except_on_the_embeddings_and_head():
    model = peft.get_peft_model(
        llama(), peft.LoraConfig(target_modules=["q_proj", "embed_tokens", "lm_head"])
    )
    prefix = "base_model.model.model.layers.0.self_attn.q_proj"
    assert chosen(model) == [f"{prefix}.lora_A.default.weight", f"{prefix}.lora_B.default.weight"]


def test_without_a_named_head_it_is_the_last_linear_layer():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    assert chosen(model) == ["0.weight"]
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0", "1"]), model)
    assert chosen(model) == ["0.lora_A.default.weight", "0.lora_B.default.weight"]


def test_a_selection_takes_parameters_and_the_name_of_any_role():
    model = net("cpu")
    assert chosen(model, selected=["head.weight", model.up.weight]) == ["embed.weight", "up.weight"]
    assert chosen(model, selected="up.weight") == ["up.weight"]
    assert chosen(model, selected=[]) == []


def test_wrappers_do_not_change_the_manifest():
    model = net("cpu")
    model.tall = checkpoint_wrapper(model.tall)
    assert ShardedMuon(torch.compile(model, backend="eager")).manifest == ShardedMuon(net("cpu")).manifest
