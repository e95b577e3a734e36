"""A `config.json` as transformers reads it, and the class of model that it describes.

The file may come from a peer, so nothing in it may choose code to run or to download.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from p2pd.core.errors import UsageError
from p2pd.core.text import printable

CHANGE_SOURCE = "Name another `model_source` in node.toml."
OWN_SCRIPT = "Or train it from your own script, with `p2pd.attach`."

_CHOOSES_CODE = (
    "attn_implementation",
    "auto_map",
    "configuration_files",
    "experts_implementation",
    "quantization_config",
)
_SPECIAL_FLOAT = "__float__"  # transformers writes infinity as {"__float__": "Infinity"}
_BAD_SETTING = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    StrictDataclassError,
    TypeError,
    ValueError,
)


def read_config(settings: dict[str, Any]) -> Any:
    """transformers' configuration object. A model that is no decoder of text is refused by name."""
    _require_known(settings)
    # Only reading a file takes all of transformers' steps, such as decoding floats and renaming old types.
    with building(), TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(_inert(settings)), "utf-8")
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    kind = config.model_type
    writes_text = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or kind in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    if config.is_encoder_decoder or not writes_text:
        what = ", but an encoder with a decoder" if config.is_encoder_decoder else ""
        raise UsageError(
            "unknown_architecture",
            f"The model type `{kind}` is no causal language model{what}.",
            f"Name a decoder-only model as `model_source` in node.toml. {OWN_SCRIPT}",
        )
    return config


def auto_class(config: Any) -> Any:
    """The class that holds the whole checkpoint, so that an adapter's paths are the checkpoint's own."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    whole = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(config.model_type)
    if whole in (None, causal) or causal in (config.architectures or ()):
        return AutoModelForCausalLM
    return AutoModelForMultimodalLM


def loads_as_text(config: Any) -> bool:
    """Whether `AutoModelForCausalLM` takes it. Of some vision-language models it takes only a part."""
    return config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


@contextmanager
def building() -> Iterator[None]:
    """Turn transformers' complaints about a configuration into errors with a remedy."""
    try:
        yield
    except ImportError as error:
        raise UsageError(
            "bad_model",
            f"This architecture needs a package that is missing: {one_line(error)}.",
            "Install it beside p2pd, on every node that trains.",
        ) from None
    except _BAD_SETTING as error:
        raise UsageError(
            "bad_model",
            f"transformers cannot build the model of this config.json: {one_line(error)}.",
            CHANGE_SOURCE,
        ) from None


def one_line(error: Exception) -> str:
    return printable(" ".join(str(error).split()), 300).rstrip(".")


def _require_known(settings: dict[str, Any]) -> None:
    kind = settings.get("model_type")
    if not isinstance(kind, str):
        raise UsageError(
            "unknown_architecture",
            "The config.json names no `model_type`, so it is not in transformers' format.",
            "Name a copy of the model in that format as `model_source` in node.toml.",
        )
    if kind in CONFIG_MAPPING:
        return
    if "auto_map" in settings:
        remedy = "It brings code of its own, so look for a copy that was converted to transformers."
    else:
        remedy = "If the model is newer than that, upgrade transformers on every node."
    raise UsageError(
        "unknown_architecture",
        f"transformers {transformers.__version__} does not know the model type `{printable(kind, 80)}`, "
        "and p2pd never runs a model's own code.",
        f"{remedy} {OWN_SCRIPT}",
    )


def _inert(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _inert(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if name == _SPECIAL_FLOAT or not (name.startswith("_") or name in _CHOOSES_CODE)
    }
