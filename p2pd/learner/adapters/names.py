"""How an adapter's tensors are named in a live model and in PEFT's files. Needs no torch."""

import re

PEFT_PREFIX = "base_model.model."

_LEAF = re.compile(r"(?:^|\.)(?:lora_[AB]\.[^.]+\.weight|lora_embedding_[AB]\.[^.]+)$")
# A live model puts the adapter's name, usually `default`, into each path. A file does not.
_SAVED_FORMS = (
    (re.compile(r"\.lora_magnitude_vector\.[^.]+\.weight$"), ".lora_magnitude_vector"),
    (re.compile(r"\.(lora_[AB])\.[^.]+\.(weight|bias)$"), r".\1.\2"),
    (re.compile(r"\.(lora_embedding_[AB]|trainable_tokens_delta)\.[^.]+$"), r".\1"),
    (re.compile(r"\.modules_to_save\.[^.]+\."), "."),
)


def is_leaf(path: str) -> bool:
    """Whether a live path is that of an A or a B matrix."""
    return _LEAF.search(path) is not None


def saved_name(path: str) -> str:
    """The name that `PeftModel.from_pretrained` expects for a live path."""
    path = path if path.startswith(PEFT_PREFIX) else PEFT_PREFIX + path
    for live, saved in _SAVED_FORMS:
        path = live.sub(saved, path)
    return path
