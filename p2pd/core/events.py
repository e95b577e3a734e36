"""A line of the daemon's log, as it is kept for `p2pd events` and `p2pd report`."""

import time
from typing import Literal

from p2pd.core.canonical import Count, Record
from p2pd.core.text import printable


class Event(Record):
    number: Count
    at: float  # Unix time, for people only
    level: Literal["info", "warning", "error"]
    name: str
    fields: dict[str, str | int | float | bool]

    @property
    def detail(self) -> str:
        return printable(" ".join(f"{name}={value}" for name, value in self.fields.items()))

    def line(self, time_format: str = "%Y-%m-%d %H:%M:%S") -> str:
        when = time.strftime(time_format, time.localtime(self.at))
        return f"{when}  {self.level:<7}  {printable(self.name)}  {self.detail}".rstrip()
