"""The smallest transformers models that still have each feature."""

import torch
import transformers

COMMON = {"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0}
LLAMA = COMMON | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def llama(**changes):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**LLAMA | changes, attention_bias=True, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(**COMMON, n_embd=64, n_layer=1, n_head=2, n_positions=64)
    return transformers.GPT2LMHeadModel(config)


def experts():
    torch.manual_seed(0)
    config = transformers.Qwen2MoeConfig(
        **LLAMA,
        num_experts=3,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=32,
    )
    return transformers.Qwen2MoeForCausalLM(config)


def t5():
    torch.manual_seed(0)
    config = transformers.T5Config(
        **COMMON, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, feed_forward_proj="gated-gelu"
    )
    return transformers.T5ForConditionalGeneration(config)
