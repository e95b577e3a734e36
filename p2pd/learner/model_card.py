"""An export's `README.md`, as the Hugging Face hub reads it: the base, the settings and the head.

The owner chose the names in it, so they only ever stand in code spans and fences that they cannot close.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
from huggingface_hub import ModelCardData

from p2pd import __version__
from p2pd.core.manifest import Manifest
from p2pd.core.text import printable
from p2pd.learner.export import BASE_FOLDER
from p2pd.store.store import HeadFiles

_MARK = "Trained with p2pd, and exported by its release"
_HUB_ID = re.compile(r"[\w.-]{1,96}/[\w.-]{1,96}", re.ASCII)


@dataclass(frozen=True)
class ModelCard:
    """What is known of one export."""

    files: HeadFiles
    manifest: Manifest
    merged: bool = False
    with_base: bool = False
    eval_loss: float | None = None
    stops: tuple[str, ...] = ()

    def write(self, file: Path) -> None:
        parts = [
            f"---\n{self._metadata().to_yaml()}\n---",
            f"# {_code(self.manifest.settings.name)}",
            f"{self._summary()} {_MARK} {__version__}.",
            "\n".join(f"- {name}: {value}" for name, value in self._facts().items() if value),
        ]
        if self._config:
            parts += ["## Use", _fenced("python", self._usage())]
        parts += ["## Settings", _fenced("toml", self._settings())]
        file.write_text("\n\n".join(parts) + "\n", "utf-8")

    @property
    def caveat(self) -> str | None:
        """What a user must know of a family whose checkpoints may hold more than a language model."""
        if "vision_config" in self._config:
            where = f" Load its base with {self._loader}." if self._is_adapter else ""
            return f"Only the language model was trained, and only on text.{where}"
        if str(self._config.get("model_type")).endswith("_text"):
            return "It is of the text model only: if the source has a vision tower, the run left that out."
        return None

    @property
    def _loader(self) -> str:
        """The class of transformers under whose paths the tensors stand."""
        named = self._config.get("architectures")
        name = named[0] if isinstance(named, list) and named else None
        if isinstance(name, str) and name.isidentifier() and not name.endswith(("CausalLM", "LMHeadModel")):
            return name
        return "AutoModelForCausalLM"

    @property
    def _config(self) -> dict[str, Any]:
        """Empty if an attached script founded the run."""
        file = self.files.base.get("config.json")
        return dict(json.loads(file.read_bytes())) if file else {}

    @property
    def _is_adapter(self) -> bool:
        return self.files.genesis.adapter is not None and not self.merged

    @property
    def _base_id(self) -> str:
        return self.files.genesis.base.id or ""

    def _metadata(self) -> ModelCardData:
        data = ModelCardData(tags=["p2pd", "lora"] if self.files.genesis.adapter else ["p2pd"])
        if _HUB_ID.fullmatch(self._base_id):  # the hub refuses a card that names anything else
            data.base_model = self._base_id
            data["base_model_relation"] = "adapter" if self._is_adapter else "finetune"
        if self._is_adapter:
            data.library_name = "peft"
        elif self._config:
            data.library_name = "transformers"
        if self._config:
            data.pipeline_tag = "image-text-to-text" if "vision_config" in self._config else "text-generation"
        return data

    def _summary(self) -> str:
        what = "A LoRA adapter" if self._is_adapter else "A whole model"
        if self.merged and self.files.genesis.adapter:
            what += ", with its LoRA adapter merged in"
        return f"{what}. {self.caveat}" if self.caveat else f"{what}."

    def _facts(self) -> dict[str, str | None]:
        genesis, head = self.files.genesis, self.files.signed.head
        packed = genesis.adapter.quantizations if genesis.adapter else []
        work = "Tokens trained on" if self._config else "Work, as the script counts it"
        return {
            "Base": self._base_id and _code(self._base_id),
            "The base's precision in training": " and ".join(packed),
            "Fingerprint of the frozen weights": _code(genesis.base.fingerprint),
            "Run": _code(genesis.run),
            "Head": f"{_code(head.id)}, of round {head.round}",
            "The head's artifact": _code(head.weights.id),
            work: f"{head.work:,}",
            "Held-out loss on the exporting node": None
            if self.eval_loss is None
            else f"{self.eval_loss:.4f}",
            "Stops at": ", ".join(map(_code, self.stops)),
        }

    def _usage(self) -> str:
        loader = self._loader
        lines = [f"from transformers import {loader}, AutoTokenizer, GenerationConfig", ""]
        if self._is_adapter:
            base = json.dumps(BASE_FOLDER if self.with_base else self._base_id)
            lines.insert(0, "from peft import PeftModel")
            lines.append(f"base = {loader}.from_pretrained({base})  # or the path of your copy")
            lines.append('base.generation_config = GenerationConfig.from_pretrained(".")')
            lines.append('model = PeftModel.from_pretrained(base, ".")')
        else:
            lines[0] = lines[0].removesuffix(", GenerationConfig")
            lines.append(f'model = {loader}.from_pretrained(".")')
        return "\n".join(["# In this folder:", *lines, 'tokenizer = AutoTokenizer.from_pretrained(".")'])

    def _settings(self) -> str:
        """Not [rounds], which the owner may have amended. A script reads only [merge]."""
        tables = {"model", "adapter", "train", "merge"} if self._config else {"merge"}
        return tomli_w.dumps(
            self.manifest.settings.model_dump(mode="json", include=tables, exclude_none=True)
        )


def card_name(out: Path) -> str:
    """A README that no export wrote is the user's own, and stays."""
    readme = out / "README.md"
    is_users = readme.exists() and _MARK.encode() not in readme.read_bytes()
    return "MODEL_CARD.md" if is_users else readme.name


def _code(text: str) -> str:
    text = printable(text)
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _fenced(language: str, text: str) -> str:
    return "\n".join([f"```{language}", *map(printable, text.strip().split("\n")), "```"])
