"""Torch's own files. They are pickles, so they are only ever read with `weights_only`."""

import io
import mmap
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from p2pd.core.descriptor import Precision
from p2pd.core.errors import Refusal, UsageError
from p2pd.core.text import printable
from p2pd.learner.torch_state import to_state_dict, to_tensors
from p2pd.tensors.container import malformed, mapped
from p2pd.tensors.dtypes import Progress, cast
from p2pd.tensors.formats import past_the_limit
from p2pd.tensors.metadata import compact_json, json_object, pack_notes, unpack_notes
from p2pd.tensors.state import Tensors

_NOTES_KEY = "p2pd-torch"  # in the state dict's `_metadata`, where `load_state_dict` passes over it
_NOT_THE_MODEL = re.compile("optim|sched|scaler|rng|callback|loops", re.IGNORECASE)
_MAX_DEPTH = 3
_TOP = "."  # the key of the outermost dict


def _is_mappable(file: Path | io.BytesIO, limit: int) -> bool:
    magic = bytes(mapped(file)[:2]) if isinstance(file, Path) else file.getvalue()[:2]
    if magic != b"PK":
        return False  # the format from before torch 1.6
    with zipfile.ZipFile(file) as archive:
        packed = [each.file_size for each in archive.infolist() if each.compress_type != zipfile.ZIP_STORED]
    if sum(packed) > limit:
        raise past_the_limit(limit)
    return not packed and isinstance(file, Path)


def _unpickle(source: Path | memoryview, limit: int) -> Any:
    file = source if isinstance(source, Path) else io.BytesIO(source)
    try:
        mappable = _is_mappable(file, limit)
        if isinstance(file, io.BytesIO):
            file.seek(0)
        with warnings.catch_warnings(), torch.serialization.set_default_mmap_options(mmap.MAP_PRIVATE):
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True, mmap=mappable)
    except Refusal:
        raise
    except Exception as error:  # noqa: BLE001 - a damaged pickle fails in every way that Python can
        wanted = re.search(r"GLOBAL ([\w.]+)", str(error))
        if wanted and isinstance(error, pickle.UnpicklingError):
            raise Refusal(
                "unsafe_pickle",
                f"The pickle wants to run `{printable(wanted[1], 100)}`, and p2pd runs no code from a file.",
                "If you trust it, load it yourself and save its `state_dict()` alone.",
            ) from None
        cause = printable(str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__, 160)
        raise malformed(f"The file is truncated, or holds more than plain tensors: {cause}.") from None


def _state_dicts(content: Mapping[Any, Any]) -> dict[str, Mapping[str, Any]]:
    """Every dict that holds tensors by name, under its dotted key."""
    found = {}
    waiting = deque[tuple[tuple[str, ...], Mapping[Any, Any]]]([((), content)])
    seen = {id(content)}  # a pickle may hold one dict many times, even inside itself
    while waiting:
        where, value = waiting.popleft()
        for name, item in value.items():
            if isinstance(name, str) and isinstance(item, Tensor):
                found[".".join(where) or _TOP] = value
            elif isinstance(name, str) and isinstance(item, Mapping) and len(where) < _MAX_DEPTH:
                if id(item) not in seen:
                    waiting.append(((*where, name), item))
                seen.add(id(item))
    return found


def _may_be_the_model(where: str, state: Mapping[str, Any]) -> bool:
    if where != _TOP:
        return not _NOT_THE_MODEL.search(where)
    # Beside a wrapped state dict there is often a loss, or the state of a random generator.
    return any(
        isinstance(item, Tensor) and item.numel() > 1 and not _NOT_THE_MODEL.search(str(name))
        for name, item in state.items()
    )


def _unwrap(content: Any, key: str | None) -> Mapping[str, Any]:
    """The model's state dict, which a training checkpoint keeps beside its optimizer and its epoch."""
    if isinstance(content, Mapping) and all(isinstance(item, Tensor) for item in content.values()):
        return content
    found = _state_dicts(content) if isinstance(content, Mapping) else {}
    if not found:
        raise Refusal(
            "no_tensors",
            "The file holds no state dict.",
            "Save one with `torch.save(model.state_dict(), ...)`.",
        )
    if key in found:
        return found[key]
    likely = [name for name, state in found.items() if _may_be_the_model(name, state)] or list(found)[:1]
    if key is None and len(likely) == 1 and not _NOT_THE_MODEL.search(likely[0]):
        return found[likely[0]]
    raise UsageError(
        "ambiguous_checkpoint",
        f"The file holds tensors under {printable(', '.join(f'`{name}`' for name in found), 300)}.",
        "Choose one with --key (key= in Python).",
    )


def read(source: Path | memoryview, key: str | None, max_expanded_bytes: int) -> Tensors:
    state = _unwrap(_unpickle(source, max_expanded_bytes), key)
    named = {path: value for path, value in state.items() if isinstance(value, Tensor)}
    # A stride of 0 lets a few stored bytes stand for any number of values.
    dense = (t for t in named.values() if t.layout == torch.strided)
    if sum(max(0, t.nbytes - t.untyped_storage().nbytes()) for t in dense) > max_expanded_bytes:
        raise past_the_limit(max_expanded_bytes)
    written = getattr(state, "_metadata", None)
    notes = written.get(_NOTES_KEY) if isinstance(written, Mapping) else None
    packed = json_object(notes, "The metadata") if isinstance(notes, str) else None
    return to_tensors(named, unpack_notes(packed).metadata)


def write(file: IO[bytes], tensors: Tensors, precision: Precision, progress: Progress | None) -> None:
    """A plain state dict, which `torch.load` reads without p2pd."""
    stored = {e.path: cast(tensors[e.path], e.dtype, e.path) for e in tensors.entries_at(precision)}
    named = to_state_dict(Tensors(stored, tensors.ties))
    # Pickle abbreviates a string object that it has met, so fresh ones keep the bytes reproducible.
    state = OrderedDict((path.encode().decode(), tensor) for path, tensor in named.items())
    vars(state)["_metadata"] = {_NOTES_KEY: compact_json(pack_notes({}, tensors.metadata))}
    try:
        torch.save(state, file)
    except RuntimeError as error:
        # Torch hides a full disk behind its own complaint about the unfinished archive.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    if progress:
        progress(tensors.size)
