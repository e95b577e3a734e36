"""Inventory, merge, load and save models, with no daemon.

A *model* is a torch module, a state dict, a dict of numpy arrays, or anything that `load` reads. Torch is
imported only for torch objects and torch files. Bad input raises `P2pdError`, and changes nothing.
"""

import io
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from p2pd.core.descriptor import DEFAULT_CHUNK_BYTES, ArtifactKind, Descriptor, Precision
from p2pd.core.errors import UsageError
from p2pd.learner import lazy
from p2pd.tensors import chunking, flat, formats, recognise, safetensors_file
from p2pd.tensors import merge as merging
from p2pd.tensors.dtypes import Progress, cast, dtype_name
from p2pd.tensors.flat import Flat
from p2pd.tensors.formats import MAX_EXPANDED_BYTES, Buffer
from p2pd.tensors.inventory import Inventory
from p2pd.tensors.state import Tensors

__all__ = [
    "Descriptor",
    "Flat",
    "Inventory",
    "Tensors",
    "describe",
    "flatten",
    "inventory",
    "load",
    "merge",
    "merge_to_file",
    "restore",
    "root_ema",
    "save",
    "state_dict",
    "to_bytes",
]

Location = str | os.PathLike[str]
Model = Any


def _torch_state() -> ModuleType:
    from p2pd.learner import torch_state

    return torch_state


def _is_stored(model: Model) -> bool:
    return isinstance(model, str | os.PathLike | Buffer)


def _is_numpy(model: Model) -> bool:
    return isinstance(model, Mapping) and all(isinstance(v, np.ndarray | np.generic) for v in model.values())


def _tensors(model: Model) -> Tensors:
    if _is_stored(model):
        return load(model)
    tensors: Tensors = Tensors.of(model) if _is_numpy(model) else _torch_state().to_tensors(model)
    return tensors


def _path_or_bytes(source: Location | Buffer) -> Path | memoryview:
    return memoryview(source).cast("B") if isinstance(source, Buffer) else Path(source)


def _reader(format: str | None, key: str | None, limit: int, copy_on_write: bool = False) -> formats.Reader:
    named = recognise.format_named(format) if format else None
    return formats.Reader(lazy.torch_backend, named, key, limit, copy_on_write)


def load(
    source: Location | Buffer,
    format: str | None = None,
    *,
    zero_copy: bool | None = None,
    key: str | None = None,
    max_expanded_bytes: int = MAX_EXPANDED_BYTES,
) -> Tensors:
    """Read a file, a sharded checkpoint's index, a model's folder, or bytes, as numpy arrays.

    From a file or a read-only buffer they are read-only views, which keep it alive. A mutable buffer is
    copied. `zero_copy` overrides both. `key` picks one of several state dicts in a torch file.
    """
    place = _path_or_bytes(source)
    tensors = _reader(format, key, max_expanded_bytes).read(place).tensors
    read_only = isinstance(place, Path) or place.readonly
    if not (read_only if zero_copy is None else zero_copy):
        return tensors.copy()
    if read_only:  # some formats decode into fresh memory, and all should behave alike
        for array in tensors.stored.values():
            array.flags.writeable = False
    return tensors


def state_dict(
    model: Model,
    format: str | None = None,
    *,
    zero_copy: bool = True,
    key: str | None = None,
    max_expanded_bytes: int = MAX_EXPANDED_BYTES,
) -> dict[str, Any]:
    """Torch tensors, for `load_state_dict`. A file's are copy-on-write views: writing never reaches it.

    Torch has no read-only tensors, so bytes and read-only arrays are copied.
    """
    if isinstance(model, str | os.PathLike):
        tensors = _reader(format, key, max_expanded_bytes, copy_on_write=True).file(Path(model)).tensors
    elif isinstance(model, Buffer):
        tensors = load(model, format, key=key, max_expanded_bytes=max_expanded_bytes)
    else:
        tensors = _tensors(model)
    stored = {path: a if zero_copy and a.flags.writeable else a.copy() for path, a in tensors.stored.items()}
    return dict(_torch_state().to_state_dict(Tensors(stored, tensors.ties)))


def save(
    model: Model,
    path: Location,
    format: str | None = None,
    *,
    precision: Precision = "full",
    force: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Write a file whole or not at all, and return its path. One without an extension gets the format's."""
    target, chosen = recognise.output_path(Path(path), format)
    with formats.output(target, force) as draft, draft.open("wb") as file:
        formats.write(file, _tensors(model), chosen, precision, lazy.torch_backend, progress)
    return target


def to_bytes(model: Model, format: str = "safetensors", *, precision: Precision = "full") -> bytes:
    file = io.BytesIO()
    formats.write(file, _tensors(model), recognise.format_named(format), precision, lazy.torch_backend)
    return file.getvalue()


def describe(
    source: Location | Buffer,
    format: str | None = None,
    *,
    kind: ArtifactKind | None = None,
    head: str | None = None,
    base_head: str | None = None,
    chunk_bytes: int = DEFAULT_CHUNK_BYTES,
    key: str | None = None,
    max_expanded_bytes: int = MAX_EXPANDED_BYTES,
) -> Descriptor:
    """The artifact that a file or bytes are. By default a full head, or at half precision a serving head."""
    place = _path_or_bytes(source)
    tensors, files = _reader(format, key, max_expanded_bytes).read(place)
    if len(files) != 1:
        raise UsageError(
            "sharded", f"An artifact is one file, and this is {len(files)}.", "Save it as one first."
        )
    [(path, found)] = files.items()
    return chunking.describe_model(
        path or place, tensors, found, kind=kind, head=head, base_head=base_head, chunk_bytes=chunk_bytes
    )


def inventory(model: Model) -> Inventory:
    """Every tensor's path, kind and shape, with totals and both hashes."""
    if _is_stored(model) or _is_numpy(model):
        return Inventory.of(_tensors(model))
    found: Inventory = _torch_state().inventory(model)
    return found


def flatten(model: Model) -> Flat:
    """The exchanged tensors as one float32 vector. Of a module, frozen parameters are left out."""
    model = load(model) if _is_stored(model) else model
    return flat.flatten(_tensors(model), inventory(model))


def restore(model: Model, vector: Flat) -> None:
    """Copy a vector into the model's own tensors, which keep their device, dtype and `requires_grad`."""
    if _is_stored(model) or (_is_numpy(model) and not all(a.flags.writeable for a in model.values())):
        raise UsageError("read_only", "The model is read-only.", "Load it with zero_copy=False.")
    arrays = flat.unflatten(vector, inventory(model))
    if not _is_numpy(model):
        _torch_state().assign(model, arrays)
        return
    rounded = {path: cast(array, dtype_name(model[path]), path) for path, array in arrays.items()}
    for path, array in rounded.items():  # only now, so that an overflow changes nothing
        model[path][...] = array


def _plan(base: Model, candidates: Iterable[tuple[Model, float]], decay: float) -> merging.Merge | None:
    weighted = [(_tensors(model), weight) for model, weight in candidates]
    plan = merging.Merge(_tensors(base), weighted, decay)
    return plan if weighted else None


def merge(
    base: Model,
    candidates: Iterable[tuple[Model, float]],
    *,
    root_ema: float = 1.0,
    threads: int | None = None,
) -> Tensors | None:
    """`base + root_ema * sum(w * (candidate - base)) / sum(w)` over floats; None without candidates."""
    plan = _plan(base, candidates, root_ema)
    return plan.to_memory(threads=threads) if plan else None


def merge_to_file(
    base: Model,
    candidates: Iterable[tuple[Model, float]],
    path: Location,
    *,
    root_ema: float = 1.0,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Path | None:
    """`merge`, streamed to a file. Without candidates nothing is written."""
    target, format = recognise.output_path(Path(path))
    formats.require_writable(target, force)
    if (plan := _plan(base, candidates, root_ema)) is None:
        return None
    if format == "safetensors":
        with formats.output(target, force) as draft:
            plan.to_file(draft, threads=threads, progress=progress)
        return target
    # Threads finish their blocks in any order, and the other formats are written front to back.
    with tempfile.TemporaryDirectory(prefix=".p2pd-", dir=target.parent) as folder:
        plan.to_file(Path(folder, "merged"), threads=threads, progress=progress)
        return save(safetensors_file.read_file(Path(folder, "merged")), target, force=force)


def root_ema(base: Model, merged: Model, decay: float) -> Tensors:
    """`base * (1 - decay) + merged * decay`. Decay 0 is exactly the base, and 1 exactly the merge."""
    start, end = _tensors(base), _tensors(merged)
    if decay != 1:
        return merging.Merge(start, [(end, 1)], decay).to_memory()
    merging.require_fit(start, end)
    return end.copy()
