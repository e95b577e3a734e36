"""A head as a folder that stock transformers, PEFT or `load_state_dict` reads."""

import json
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from p2pd.core.descriptor import Format, Precision
from p2pd.core.errors import UsageError
from p2pd.core.files import sync
from p2pd.core.genesis import BaseFileName
from p2pd.learner.adapters.names import saved_name
from p2pd.learner.lazy import torch_backend
from p2pd.store.store import HeadFiles
from p2pd.tensors import formats
from p2pd.tensors.recognise import EXTENSIONS
from p2pd.tensors.safetensors_file import read_file
from p2pd.tensors.state import Tensors

BASE_FOLDER = "base"


@dataclass(frozen=True)
class Export:
    """One head's files, and the form in which they are written."""

    files: HeadFiles
    format: Format = "safetensors"
    precision: Precision = "full"
    stock_names: bool = False  # those of `save_pretrained`, where they differ from the live model's

    def adapter(self, folder: Path) -> None:
        """What PEFT's `save_pretrained` would write, and the tokenizer."""
        adapter = self.files.genesis.adapter
        assert adapter is not None
        weights = read_file(self.files.weights)
        # PEFT looks a tied tensor up under each of its names.
        names = {spec.path: spec.tied_to or spec.path for spec in self.files.genesis.tensors}
        stored = {saved_name(path): weights[name] for path, name in names.items() if name in weights}
        self._write(folder, "adapter_model", Tensors(stored))
        (folder / "adapter_config.json").write_text(adapter.config + "\n", "utf-8")
        self._copy_base(
            folder, lambda name: name not in ("config.json", "generation_config.json", "model.safetensors")
        )

    def whole(self, folder: Path) -> None:
        """The complete state dict of a run without an adapter."""
        frozen = self.files.base.get("model.safetensors")
        stored = (read_file(frozen).stored if frozen else {}) | read_file(self.files.weights).stored
        ties = {spec.path: spec.tied_to for spec in self.files.genesis.tensors if spec.tied_to}
        if "config.json" in self.files.base:
            self.transformers_model(folder, Tensors(stored, ties), {})
        else:
            # `load_state_dict` wants every name, and a plain reader knows nothing of ties.
            self._write(
                folder, "model", Tensors(stored | {alias: stored[path] for alias, path in ties.items()})
            )

    def transformers_model(self, folder: Path, tensors: Tensors, changes: Mapping[str, Any]) -> None:
        """Dense tensors, with the base's configuration and tokenizer."""
        config = json.loads(self.files.base["config.json"].read_bytes())
        # transformers rounds the weights to this dtype as it loads them.
        dtype = "float16" if self.precision == "half" else "float32"
        for part in config.values():
            if isinstance(part, dict) and "dtype" in part and "model_type" in part:
                part["dtype"] = dtype
        for part in filter(None, (config, config.get("text_config"))):
            part.pop("quantization_config", None)
            part.pop("torch_dtype", None)
            part |= {"dtype": dtype, **changes}
        if self.stock_names and self.format in ("safetensors", "torch"):
            tensors = _as_stock_saves(tensors, config)
        self._write(folder, "model", tensors)
        self._copy_base(folder, lambda name: name not in ("config.json", "model.safetensors"))
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")

    def base(self, folder: Path) -> None:
        """The frozen model as the run holds it, quantised or not."""
        (folder / BASE_FOLDER).mkdir()
        self._copy_base(folder / BASE_FOLDER, lambda name: True)

    def _copy_base(self, folder: Path, wanted: Callable[[str], bool]) -> None:
        for name in filter(wanted, self.files.base):
            shutil.copyfile(self.files.base[name], folder / name)
        settings = folder / "tokenizer_config.json"
        if settings.exists() and isinstance(json.loads(settings.read_bytes()).get("chat_template"), list):
            # transformers would take this copy of the default template, and overlook the named ones.
            (folder / "chat_template.jinja").unlink(missing_ok=True)

    def _write(self, folder: Path, stem: str, tensors: Tensors) -> None:
        head = self.files.signed.head
        noted = Tensors(tensors.stored, tensors.ties, {"head": head.id, "round": str(head.round)})
        with (folder / _file_name(stem, self.format)).open("wb") as file:
            formats.write(file, noted, self.format, self.precision, torch_backend)


def _as_stock_saves(tensors: Tensors, config: dict[str, Any]) -> Tensors:
    from p2pd.learner.builtin.models import empty_model
    from p2pd.learner.stored_names import StoredNames
    from p2pd.learner.torch_state import to_state_dict, to_tensors

    return to_tensors(StoredNames(empty_model(config)).to_stored(to_state_dict(tensors)))


def _file_name(stem: str, format: Format) -> str:
    prefix = "pytorch_" if (stem, format) == ("model", "torch") else ""  # where transformers looks
    return prefix + stem + EXTENSIONS[format][0]


def require_free(out: Path, force: bool) -> None:
    if not out.is_dir() and (out.exists() or out.is_symlink()):
        raise UsageError("not_a_folder", f"{out} is not a folder.", "Name a folder to export into.")
    if out.is_dir() and not force and any(out.iterdir()):
        raise UsageError(
            "output_exists", f"{out} is not empty.", "Name another folder, or replace its model with --force."
        )


@contextmanager
def output_folder(out: Path) -> Iterator[Path]:
    """A draft whose files appear in `out` on success. Files there that are no part of a model stay."""
    existed = out.is_dir()
    out.parent.mkdir(parents=True, exist_ok=True)
    draft = (out if existed else out.parent) / f".export-{secrets.token_hex(4)}.tmp"
    draft.mkdir()
    try:
        yield draft
        files = sorted(path for path in draft.rglob("*") if path.is_file())
        for path in files:
            sync(path)
        if existed:
            _replace_model(draft, files, out)
        else:
            draft.rename(out)
        sync(out if existed else out.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _replace_model(draft: Path, files: list[Path], out: Path) -> None:
    # A loader would prefer an adapter or a weights file left by an earlier export.
    weights = {_file_name(stem, format) for stem in ("model", "adapter_model") for format in EXTENSIONS}
    stale = weights | {"adapter_config.json", *get_args(BaseFileName)}
    for path in files:
        target = out / path.relative_to(draft)
        target.parent.mkdir(exist_ok=True)
        path.replace(target)
        stale.discard(str(path.relative_to(draft)))
    for name in stale:
        (out / name).unlink(missing_ok=True)
