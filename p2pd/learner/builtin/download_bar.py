"""How far a download from the hub has got, as lines that the daemon's log takes."""

import io
import logging
from typing import Any

from tqdm import tqdm

from p2pd.core.text import bar_text, duration_text, size_text

_EVERY_S = 5.0

log = logging.getLogger("p2pd")


class LoggedBar(tqdm):  # type: ignore[misc]
    """A `tqdm` that logs a line where it would redraw. A short download says nothing."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)  # the hub's own
        quiet = {"file": io.StringIO(), "leave": False, "disable": False}
        super().__init__(*args, **options | quiet | {"delay": _EVERY_S, "mininterval": _EVERY_S})

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and self.total:
            rate = self.format_dict["rate"]
            left = f", {duration_text(round((self.total - self.n) / rate))} left" if rate else ""
            amount = f"{size_text(self.n)} of {size_text(self.total)}{left}"
            log.warning("Downloading %s %s %s", self.desc, bar_text(self.n / self.total), amount)
        return False
