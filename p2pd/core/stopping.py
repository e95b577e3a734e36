"""Which signals stop a daemon, and how the time until it would be killed is shared out."""

import os
import signal
from typing import NamedTuple

from p2pd.core.errors import UsageError
from p2pd.core.units import seconds

STOP_TIMEOUT = "P2PD_STOP_TIMEOUT"

_LEAVE_S = 30.0
_SCRIPT_S = 10.0


class StopTimes(NamedTuple):
    leave_s: float  # to publish the work in hand, and for a peer to fetch it
    script_s: float  # from a script's or a tracker's SIGTERM to its SIGKILL
    kill_s: float | None  # until `p2pd up` kills the daemon, whose checkpoint has what the others leave


def stop_times() -> StopTimes:
    if not (text := os.environ.get(STOP_TIMEOUT, "").strip("\"' \r\n")):
        return StopTimes(_LEAVE_S, _SCRIPT_S, None)
    try:
        timeout_s = seconds(text)
    except ValueError:
        timeout_s = 0
    if not 1 <= timeout_s <= 86400:
        raise UsageError(
            "bad_setting",
            f"{STOP_TIMEOUT} is not a time between a second and a day.",
            "Give the time from SIGTERM to SIGKILL, such as 10s or 2m.",
        )
    return StopTimes(0.6 * timeout_s, min(_SCRIPT_S, 0.15 * timeout_s), 0.9 * timeout_s)


def daemon_signals() -> list[signal.Signals]:
    """SIGHUP reloads, and the others stop. A daemon that was started deaf to SIGTERM stays so."""
    heeded = [signal.SIGINT, signal.SIGHUP, signal.SIGUSR1]
    return heeded if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN else [*heeded, signal.SIGTERM]
