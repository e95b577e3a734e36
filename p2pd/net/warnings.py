"""What the operator should know about the network, in plain words."""

import math

import structlog
import trio

from p2pd.core.text import printable

MAX_TRANSIENT = 8
TRANSIENT_S = 300.0
_FLOOD_QUIET_S = 10.0

log = structlog.get_logger()


class NetworkWarnings:
    """Owns one sentence a subject. Each is logged when it appears, and not again while its reason stays."""

    def __init__(self) -> None:
        self._current: dict[str, tuple[str, str, float]] = {}  # reason, text, until
        self._quiet_until = -math.inf

    def report(self, subject: str, reason: str, text: str, *, lasting: bool = False) -> None:
        """A lasting warning stays until it is cleared. The others are bounded: strangers cause them."""
        now, text = trio.current_time(), printable(text)
        is_new = subject not in self._current or self._current[subject][0] != reason
        self._current[subject] = reason, text, math.inf if lasting else now + TRANSIENT_S
        transient = [name for name, (_, _, until) in self._current.items() if until != math.inf]
        if len(transient) > MAX_TRANSIENT:
            del self._current[transient[0]]
            if not is_new or now <= self._quiet_until:
                return
            self._quiet_until = now + _FLOOD_QUIET_S
        if is_new:
            log.warning("network trouble", reason=reason, detail=text)

    def clear(self, subject: str) -> None:
        self._current.pop(subject, None)

    def clear_lasting(self) -> None:
        self._current = {name: entry for name, entry in self._current.items() if entry[2] != math.inf}

    def texts(self) -> list[str]:
        now = trio.current_time()
        return [text for _, text, until in self._current.values() if until > now]
