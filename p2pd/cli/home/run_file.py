"""Writing a run's settings out."""

from collections.abc import Iterable
from typing import Any

import tomli_w

from p2pd.core.text import printable

_HEADER = "A run's settings, listed in docs/configuration.md. `p2pd init` and `p2pd next` take this file."


def run_file_text(table: dict[str, Any], comments: Iterable[str] = ()) -> str:
    return "".join(f"# {printable(line)}\n" for line in (_HEADER, *comments)) + tomli_w.dumps(table)
