"""Tiny random checkpoints of the families that people fine-tune, as stock transformers saves them."""

import copy
import os

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from tests.learner.support import saved

TAKE_ALL = bool(os.environ.get("P2PD_ALL_ARCHITECTURES"))  # by `make test-architectures`

# Weights this large make a wrong tensor show in the logits. Tokens from 256 on stand for images.
TOKENS = {
    "vocab_size": 272,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
    "initializer_range": 0.1,
}
STACK = TOKENS | {"hidden_size": 64, "num_hidden_layers": 2}
PLAIN = STACK | {"num_attention_heads": 2}
DENSE = PLAIN | {"intermediate_size": 128, "num_key_value_heads": 1}
WINDOW = DENSE | {"head_dim": 32, "sliding_window": 4}
# More than ten, so that sorting the experts' names as text would show.
EXPERTS = {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 64}
LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_group": 1}
ROUTED |= {"topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 32, "num_key_value_heads": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
DELTA = DENSE | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
GEMMA4 = WINDOW | {
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 272,
    "hidden_size_per_layer_input": 64,
}
TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 8}
QWEN_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
QWEN_TOWER |= {"patch_size": 4}


def sections(*sizes, **more):
    """Qwen's rotary embedding has a section each for time, height and width."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [*sizes], **more}}


def seeing(text, tower, **more):
    return {"text_config": text, "vision_config": tower, **more}


QWEN3_5 = DELTA | sections(2, 1, 1, partial_rotary_factor=0.25)
ATTENTION = {
    "llama": DENSE | {"tie_word_embeddings": True},
    "mistral": WINDOW,
    "qwen2": DENSE,
    "qwen3": DENSE | {"head_dim": 32},
    "gemma2": WINDOW,
    "gemma3_text": WINDOW,
    "phi3": DENSE,
    "olmo2": DENSE,
    "granite": DENSE,
    "smollm3": DENSE,
    "cohere2": WINDOW,
    "gpt2": PLAIN | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "gpt_neox": PLAIN | {"intermediate_size": 64},
    "opt": PLAIN | {"ffn_dim": 64, "word_embed_proj_dim": 64, "dropout": 0.0},
    "falcon": PLAIN,
    "bloom": PLAIN,
}
MIXTURES = {
    "mixtral": DENSE | LOCAL_EXPERTS,
    "qwen2_moe": DENSE | SHARED_EXPERT,
    "qwen3_moe": DENSE | EXPERTS,
    "gpt_oss": WINDOW | LOCAL_EXPERTS,
    "deepseek_v3": DENSE | ROUTED | LATENT,
    "glm4_moe": DENSE | ROUTED,
    "phimoe": DENSE | LOCAL_EXPERTS,
    "llama4_text": DENSE | LOCAL_EXPERTS | {"head_dim": 32, "intermediate_size_mlp": 64},
}
RECURRENT = {
    "mamba": STACK | {"state_size": 4},
    "falcon_mamba": STACK | {"state_size": 4},
    "mamba2": STACK | {"state_size": 4, "num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 16},
    "falcon_h1": DENSE | MAMBA | {"mamba_d_ssm": 128, "mamba_d_head": 16},
    "bamba": DENSE | MAMBA | {"attn_layer_indices": [1]},
    "jamba": DENSE | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_d_state": 4},
    "granitemoehybrid": DENSE | MAMBA | LOCAL_EXPERTS | {"layer_types": ["mamba", "attention"]},
    "nemotron_h": DENSE
    | {"hybrid_override_pattern": "M*", "head_dim": 32, "mamba_num_heads": 8, "mamba_head_dim": 16}
    | {"n_groups": 1, "ssm_state_size": 4, "chunk_size": 16},
    "lfm2": DENSE | {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": DELTA | SHARED_EXPERT,
    "qwen3_5_text": QWEN3_5,
}
SEEING = {
    "gemma3": seeing(WINDOW, TOWER, mm_tokens_per_image=4, image_token_index=260),
    "gemma4": seeing(
        GEMMA4, TOWER | {"head_dim": 32, "num_key_value_heads": 2, "position_embedding_size": 8}
    ),
    "llava": seeing(DENSE | {"model_type": "llama"}, TOWER | {"model_type": "clip_vision_model"}),
    "mistral3": seeing(DENSE | {"model_type": "mistral"}, TOWER | {"model_type": "pixtral"}),
    "qwen2_5_vl": seeing(DENSE | sections(8, 4, 4), QWEN_TOWER),
    "qwen3_vl": seeing(DENSE | {"head_dim": 32} | sections(8, 4, 4), QWEN_TOWER),
    "qwen3_vl_moe": seeing(DENSE | EXPERTS | {"head_dim": 32} | sections(8, 4, 4), QWEN_TOWER),
    "qwen3_5": seeing(QWEN3_5, QWEN_TOWER),
    "qwen3_5_moe": seeing(QWEN3_5 | SHARED_EXPERT, QWEN_TOWER),
}
SETTINGS = ATTENTION | MIXTURES | RECURRENT | SEEING


def auto_class(name):
    return AutoModelForImageTextToText if name in SEEING else AutoModelForCausalLM


def build(name):
    torch.manual_seed(0)
    return auto_class(name).from_config(AutoConfig.for_model(name, **copy.deepcopy(SETTINGS[name])))


def checkpoint(name, folder):
    return saved(build(name), folder)


def load(name, folder, **options):
    """By stock transformers, which must find every tensor and no other."""
    model, report = auto_class(name).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def load_in_4_bits(name, folder):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return load(name, folder, quantization_config=config, device_map="cpu")
