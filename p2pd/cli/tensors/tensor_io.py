"""What the commands on tensor files share. It imports numpy, so they import it only when they run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from rich.console import Console
from rich.progress import Progress as Bars

from p2pd.core.canonical import first_problem
from p2pd.core.errors import UsageError
from p2pd.core.units import Bytes
from p2pd.learner.lazy import torch_backend
from p2pd.tensors import formats, recognise
from p2pd.tensors.dtypes import Progress


def reader(key: str | None, max_expanded: str) -> formats.Reader:
    try:
        limit = TypeAdapter(Bytes).validate_python(max_expanded)
    except ValidationError as error:
        raise UsageError("bad_size", f"--max-expanded: {first_problem(error)}.") from None
    return formats.Reader(torch_backend, key=key, max_expanded_bytes=limit)


def writable(path: Path, force: bool) -> Path:
    """The output with its extension, checked before any work is done."""
    target, _ = recognise.output_path(path)
    formats.require_writable(target, force)
    return target


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    with Bars(console=Console(stderr=True), transient=True) as bars:
        yield partial(bars.advance, bars.add_task(title, total=total))
