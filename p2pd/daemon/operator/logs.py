"""The daemon's log, on stderr: columns on a terminal, JSON lines anywhere else."""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import structlog

from p2pd.core.text import printable
from p2pd.daemon.operator.systemd import logs_to_journal

Entry = MutableMapping[str, Any]

_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3}  # as in syslog


def configure(level: str, record: Callable[[str, Mapping[str, Any]], None]) -> None:
    """Call it after importing libp2p, which rearranges logging. `record` gets all but debug lines."""

    def sift(_logger: Any, _method: str, entry: Entry) -> Entry:
        if entry["level"] != "debug":
            record(entry["level"], entry)
        if _PRIORITIES[entry["level"]] > _PRIORITIES[level]:
            raise structlog.DropEvent
        return entry

    processors: list[Any] = [structlog.processors.add_log_level, sift]
    if sys.stderr.isatty():
        processors += [
            structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
            _as_text,
            structlog.dev.ConsoleRenderer(colors=not os.environ.get("NO_COLOR"), sort_keys=False),
        ]
    else:
        processors += [
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
            *([_with_priority] if logs_to_journal() else []),
        ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger("debug" if level == "debug" else "info"),
        logger_factory=lambda *_: _STDERR,
    )
    # libp2p logs every lost connection as an error with a traceback; net/ reports those in words.
    logging.disable(logging.NOTSET if level == "debug" else logging.CRITICAL)


def _as_text(_logger: Any, _method: str, entry: Entry) -> Entry:
    return {key: printable(value) if isinstance(value, str) else value for key, value in entry.items()}


def _with_priority(_logger: Any, method: str, line: str) -> str:
    """The journal takes the prefix off again."""
    return f"<{_PRIORITIES.get(method, 3)}>{line}"


class _Stderr:
    """Owns the line that stands under the log on a terminal."""

    footer = ""

    def msg(self, line: str) -> None:
        self.write(line + "\n", self.footer)

    def write(self, text: str, footer: str) -> None:
        erase, self.footer = "\r\x1b[K" if self.footer else "", footer
        try:
            os.write(sys.stderr.fileno(), (erase + text + footer).encode(errors="replace"))
        except OSError:
            return  # a full disk or a closed pipe under the log must not stop the node

    debug = info = warning = error = critical = exception = msg


_STDERR = _Stderr()


def set_footer(line: str) -> None:
    """Keep a line under the log, on a terminal. An empty one takes it away."""
    if _STDERR.footer or (line and sys.stderr.isatty()):
        _STDERR.write("", printable(line)[: shutil.get_terminal_size().columns - 1])
