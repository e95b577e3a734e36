"""Reading `model_source`, which only the owner's node does, and only once."""

import copy
import errno
import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import init_empty_weights  # type: ignore[import-untyped, unused-ignore]
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from p2pd.core.errors import P2pdError, Refusal, UsageError
from p2pd.core.genesis import PROCESSOR_FILES
from p2pd.core.text import printable
from p2pd.data.tokenizer import choose_template
from p2pd.learner import host_memory
from p2pd.learner.builtin import tiny
from p2pd.learner.builtin.configuration import CHANGE_SOURCE, auto_class, loads_as_text, read_config
from p2pd.learner.builtin.download_bar import LoggedBar
from p2pd.learner.builtin.download_faults import download_fault
from p2pd.learner.builtin.models import empty_model
from p2pd.learner.mapping import mapped_tensors, spilled
from p2pd.learner.stored_names import StoredNames

_DOWNLOADS_AT_ONCE = 8
_UNREADABLE = (OSError, ValueError, TypeError, KeyError, SafetensorError, Refusal)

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
            return {name: file for name in PROCESSOR_FILES if (file := self._optional_file(name))}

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
            model, report = self._load(loader, config)
        if report["missing_keys"] and can_split and not text_only:
            del model  # many fine-tunes keep the configuration, and drop the vision tower
            return self.dense_model(text_only=True)
        # transformers would fill these with random values, and only warn.
        if missing := sorted(report["missing_keys"]):
            raise UsageError("missing_tensor", f"{self.name} has no `{missing[0]}`.", CHANGE_SOURCE)
        if report["mismatched_keys"]:
            path, stored, needed = min(report["mismatched_keys"])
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
            files = self._weight_files() or [self._file("model.safetensors")]
            return {path: value for file in files for path, value in mapped_tensors(file).items()}

    def _load(self, loader: Any, config: Any) -> tuple[Any, dict[str, Any]]:
        """Its weights are views of the files, as far as transformers leaves them as they are stored."""
        options = {"dtype": "auto", "output_loading_info": True, "ignore_mismatched_sizes": True}
        if sum(file.stat().st_size for file in self._weight_files()) < host_memory.available_bytes() / 2:
            loaded = loader.from_pretrained(self.name, config=config, trust_remote_code=False, **options)
        else:
            with init_empty_weights(include_buffers=False):
                empty = loader.from_config(copy.deepcopy(config), trust_remote_code=False)
            tensors = _fused_on_disk(empty, self.stored_tensors())
            own = config if type(config) is type(empty.config) else config.get_text_config()
            loaded = type(empty).from_pretrained(None, config=own, state_dict=tensors, **options)
        return loaded[0], loaded[1]

    def _weight_files(self) -> list[Path]:
        """Its safetensors files, downloaded. Empty if its weights are in PyTorch's own format."""
        if file := self._optional_file("model.safetensors"):
            return [file]
        if file := self._optional_file("model.safetensors.index.json"):
            names = sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
            with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
                return list(threads.map(self._file, names))
        if self._optional_file("pytorch_model.bin") or self._optional_file("pytorch_model.bin.index.json"):
            return []
        return [self._file("model.safetensors")]  # a hub that fails also looks as if it had none

    def _optional_file(self, name: str) -> Path | None:
        file = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False, tqdm_class=LoggedBar)
        return Path(file) if file else None

    def _settings(self) -> dict[str, Any]:
        with self._reading("configuration"):
            return dict(json.loads(self._file("config.json").read_bytes()))

    def _file(self, name: str) -> Path:
        return Path(cached_file(self.name, name, tqdm_class=LoggedBar))

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, P2pdError) and not isinstance(error, Refusal):
                raise
            cause = printable(str(error).strip().partition("\n")[0].rstrip("."), 300)
            message = f"Cannot read the {what} of the model `{self.name}`: {cause}."
            if not Path(self.name).is_absolute() and (fault := download_fault(error, self.name, message)):
                raise fault from None
            if not isinstance(error, _UNREADABLE) or getattr(error, "errno", None) == errno.ENOSPC:
                raise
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


def _fused_on_disk(model: Any, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers would fuse all experts in memory. Here each fused tensor goes to the disk at once."""
    names, tensors = StoredNames(model), {}
    parts: dict[str | None, dict[str, Tensor]] = defaultdict(dict)
    for name, value in stored.items():
        if names.is_converted(name) and (path := names.live_path(name)):
            parts[path][name] = value
        else:
            tensors[name] = value
    for group in parts.values():
        tensors |= {path: spilled(value) for path, value in names.to_live(group, CHANGE_SOURCE).items()}
    return tensors
