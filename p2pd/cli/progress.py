"""Progress bars, on stderr and only on a terminal. They leave nothing behind."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from p2pd.core.text import printable, size_text

_LOOK_S = 0.2


class Bar(NamedTuple):
    share: float | None  # None where the end is not known
    text: str


ShowBars = Callable[[Mapping[str, Bar]], None]


@contextmanager
def progress_bars() -> Iterator[ShowBars]:
    """Gives a function that takes all bars that are to stand there now, by label."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def show(bars: Mapping[str, Bar]) -> None:
        table = Table.grid(padding=(0, 1))
        for label, (share, text) in bars.items():
            bar = ProgressBar(None if share is None else 1.0, share or 0.0, width=20)
            table.add_row(Text(printable(label)), bar, Text(printable(text)))
        live.update(table)

    with Live(console=Console(stderr=True), transient=True, redirect_stdout=False) as live:
        yield show


@contextmanager
def watching_folder(folder: Path, expected_bytes: int, show: ShowBars) -> Iterator[None]:
    """A bar for the bytes in a folder, which any library may be writing."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_LOOK_S):
            with suppress(OSError):  # a file was renamed meanwhile
                size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                text = f"{size_text(size)} of about {size_text(max(size, expected_bytes))}"
                show({"writing": Bar(min(1.0, size / expected_bytes), text)})

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
