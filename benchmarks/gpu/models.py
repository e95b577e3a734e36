"""The shapes of well-known models. Their weights here are random, or have no values at all."""


def _shape(kind, hidden, inner, layers, heads, shared_heads, vocabulary, tied=False):
    return {
        "model_type": kind,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": shared_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
        "dtype": "bfloat16",
    }


LLAMA_8B = _shape("llama", 4096, 14336, 32, 32, 8, 128256)
LLAMA_1B = _shape("llama", 2048, 8192, 16, 32, 8, 128256, tied=True)
QWEN_7B = _shape("qwen2", 3584, 18944, 28, 28, 4, 152064)
SMOL_135M = _shape("llama", 576, 1536, 30, 9, 3, 49152, tied=True)
WIDE_VOCABULARY = _shape("llama", 64, 128, 2, 2, 2, 150000, tied=True) | {"dtype": "float32"}
SMALL = _shape("qwen2", 128, 256, 2, 4, 2, 512)
