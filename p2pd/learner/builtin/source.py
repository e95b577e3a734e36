"""Reading `model_source`, which only the owner's node does, and only once."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.genesis import PROCESSOR_FILES
from p2pd.core.text import printable
from p2pd.data.tokenizer import choose_template
from p2pd.learner.builtin import tiny
from p2pd.learner.builtin.configuration import CHANGE_SOURCE, auto_class, loads_as_text, read_config
from p2pd.learner.builtin.models import empty_model

log = logging.getLogger("p2pd")


@dataclass(frozen=True)
class ModelSource:
    """A hub id, a folder, or `tiny`."""

    name: str
    chat_template: str | None = None  # the run's own

    @property
    def base_id(self) -> str:
        """What peers are told. Where a folder lies is the owner's own business."""
        return Path(self.name).name if Path(self.name).is_absolute() else self.name

    def settings(self) -> dict[str, Any]:
        """Its `config.json`, checked to be of a model that the learner can build."""
        if self.name == tiny.NAME:
            return dict(json.loads(tiny.tiny_model().config.to_json_string()))
        if Path(self.name).is_absolute() and not (Path(self.name) / "config.json").is_file():
            raise _no_model_in(Path(self.name))
        settings = self._settings()
        empty_model(settings)
        return settings

    def tokenizer(self) -> Any:
        if self.name == tiny.NAME:
            tokenizer = tiny.tiny_tokenizer()
            choose_template(tokenizer, None, self.chat_template)
            return tokenizer
        with self._reading("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
            choose_template(tokenizer, self.name, self.chat_template)
        # With no files to read, some tokenizer classes come up holding their special tokens only.
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UsageError("bad_model", f"{self.name} has no tokenizer.json.", CHANGE_SOURCE)
        return tokenizer

    def generation_config(self) -> Any | None:
        if self.name == tiny.NAME:
            return None
        try:
            return GenerationConfig.from_pretrained(self.name)
        except (OSError, ValueError):
            return None

    def processor_files(self) -> dict[str, Path]:
        """How images are prepared for it. Training needs none of this, but whoever serves an export does."""
        if self.name == tiny.NAME or "vision_config" not in self._settings():
            return {}
        with self._reading("processor"):
            found = {
                name: cached_file(self.name, name, _raise_exceptions_for_missing_entries=False)
                for name in PROCESSOR_FILES
            }
        return {name: Path(file) for name, file in found.items() if file}

    def dense_model(self, *, text_only: bool = False) -> Any:
        """The whole checkpoint, or with `text_only` the part that `AutoModelForCausalLM` can take."""
        if self.name == tiny.NAME:
            return tiny.tiny_model()
        config = read_config(self._settings())
        loader = auto_class(config)
        can_split = loader is not AutoModelForCausalLM and loads_as_text(config)
        if can_split and text_only:
            loader = AutoModelForCausalLM
        with self._reading("weights"):
            model, report = loader.from_pretrained(
                self.name,
                config=config,
                dtype="auto",
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        if report["missing_keys"] and can_split and not text_only:
            del model  # many fine-tunes keep the configuration, and drop the vision tower
            return self.dense_model(text_only=True)
        # transformers would fill these with random values, and only warn.
        if missing := sorted(report["missing_keys"]):
            raise UsageError("missing_tensor", f"{self.name} has no `{missing[0]}`.", CHANGE_SOURCE)
        for path, stored, needed in sorted(report["mismatched_keys"]):
            raise UsageError(
                "wrong_shape",
                f"`{path}` of {self.name} has shape {list(stored)}, but the model needs {list(needed)}.",
                CHANGE_SOURCE,
            )
        if can_split and text_only:
            log.warning("The run holds only the language model of %s, and no vision tower.", self.name)
        return model

    def stored_tensors(self) -> dict[str, Tensor]:
        """The tensors of its safetensors files, exactly as they lie there."""
        with self._reading("weights"):
            index = cached_file(
                self.name, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False
            )
            shards = json.loads(Path(index).read_bytes())["weight_map"].values() if index else None
            names = sorted(set(shards or ["model.safetensors"]))
            return {path: value for name in names for path, value in load_file(self._file(name)).items()}

    def _settings(self) -> dict[str, Any]:
        with self._reading("configuration"):
            return dict(json.loads(self._file("config.json").read_bytes()))

    def _file(self, name: str) -> Path:
        return Path(cached_file(self.name, name))

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, TypeError, KeyError, SafetensorError) as error:
            cause = printable(str(error).strip().partition("\n")[0].rstrip("."), 300)
            message = f"Cannot read the {what} of the model `{self.name}`: {cause}."
            if _hub_is_unreachable(error):
                remedy = "Check the network, or name a folder as `model_source` in node.toml."
                raise P2pdError("hub_unreachable", message, remedy) from None
            raise UsageError(
                "unknown_model" if what == "configuration" else "bad_model",
                message,
                f"{CHANGE_SOURCE} A private or gated model needs $HF_TOKEN.",
            ) from None


def _no_model_in(folder: Path) -> UsageError:
    remedy = CHANGE_SOURCE
    if (folder / "adapter_config.json").is_file():
        remedy = "It is an adapter: name it as `checkpoint` in node.toml, and its base as `model_source`."
    elif folder.suffix == ".gguf" or any(folder.glob("*.gguf")):
        remedy = "GGUF files cannot be trained. Name the model that they were made from as `model_source`."
    return UsageError("unknown_model", f"{folder} is no folder with a config.json.", remedy)


def _hub_is_unreachable(error: BaseException | None) -> bool:
    """Whether trying again could help. An answer that refuses the name cannot."""
    offline = False
    while error is not None:
        status = getattr(getattr(error, "response", None), "status_code", None)
        names_nothing = isinstance(error, RepositoryNotFoundError | GatedRepoError | HFValidationError)
        if status in (401, 403, 404) or names_nothing:
            return False
        offline |= status is not None or type(error).__name__ == "LocalEntryNotFoundError"
        error = error.__cause__
    return offline
