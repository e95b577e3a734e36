"""The daemon's log, on stderr: columns on a terminal, JSON lines anywhere else."""

import logging
import os
import sys
from collections.abc import MutableMapping
from typing import Any

import structlog

from p2pd.core.text import printable


def _as_text(_logger: Any, _method: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    return {key: printable(value) if isinstance(value, str) else value for key, value in event.items()}


def configure(level: str) -> None:
    """Call it after importing libp2p, which rearranges logging."""
    processors: list[Any] = [structlog.processors.add_log_level]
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
        ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
    )
    # libp2p logs every lost connection as an error with a traceback; net/ reports those in words.
    logging.disable(logging.NOTSET if level == "debug" else logging.CRITICAL)


class _Stderr:
    def msg(self, line: str) -> None:
        try:
            os.write(sys.stderr.fileno(), line.encode(errors="replace") + b"\n")
        except OSError:
            return  # a full disk or a closed pipe under the log must not stop the node

    debug = info = warning = error = critical = exception = msg
