"""Tensors that lie in a file and not in memory, so that a model may be larger than the host's."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from p2pd.learner.torch_state import to_tensor
from p2pd.tensors.container import Header, about, header_key
from p2pd.tensors.safetensors_file import read_header

_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on

_last_header: dict[tuple[bytes, int], Header] = {}


def mapped_tensors(path: Path) -> dict[str, Tensor]:
    """Views of a safetensors file, which no write to them reaches. Raises `Refusal` if it is damaged.

    safetensors maps a file in the same way, but has the kernel reserve memory for all of it.
    """
    with path.open("rb") as file, about(path):
        data = memoryview(b"")
        if path.stat().st_size:
            data = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _NORESERVE))
        return {name: to_tensor(array) for name, array in _header(data).views().stored.items()}


def _header(data: memoryview) -> Header:
    """Every head of a run has the same one, and checking it would cost more than the adopt."""
    key = header_key(data)
    if (header := _last_header.get(key)) is None:
        header = replace(read_header(data), data=memoryview(b""))
        _last_header.clear()
        _last_header[key] = header
    return replace(header, data=data)


@contextmanager
def spilling_to(folder: Path) -> Iterator[None]:
    """Have temporary files there for a while, since /tmp is often memory."""
    before, tempfile.tempdir = tempfile.tempdir, str(folder)
    try:
        yield
    finally:
        tempfile.tempdir = before


def spilled(tensor: Tensor) -> Tensor:
    """A copy in a temporary file, which is freed with the last view of it."""
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
    if data.numel() < mmap.PAGESIZE * 16:
        return tensor.detach().to("cpu", copy=True)
    with tempfile.NamedTemporaryFile() as file:
        file.write(data.numpy().data)  # and not through the mapping, where a full disk would be a crash
        file.flush()
        copy = torch.from_file(file.name, shared=True, size=data.numel(), dtype=torch.uint8)
    return copy.view(tensor.dtype).view(tensor.shape)
