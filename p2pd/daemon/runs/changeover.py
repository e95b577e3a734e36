"""The moment between two runs. The daemon stops as it always does, commits the change, and starts again."""

import math
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from types import FrameType

import structlog

from p2pd.core.config import NodeSettings
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.home import Home
from p2pd.core.lock import changing_runs
from p2pd.core.stopping import daemon_signals
from p2pd.daemon.operator.event_log import EventLog
from p2pd.daemon.runs.leaving import leave_run
from p2pd.daemon.runs.opening import carry_revocations, found_from_earlier_head
from p2pd.net.peers.own_addresses import LISTENING_FACT, Listening
from p2pd.store.store import Store

log = structlog.get_logger()

RETRY_S = 30.0


@dataclass(frozen=True)
class Departure:
    failure: str | None = None  # why the run that is left was never founded


class Changeover:
    """Owns what outlasts that restart. Meanwhile signals are put off, and commands wait for the daemon."""

    def __init__(self, home: Home) -> None:
        self.departure: Departure | None = None  # until the daemon is up again
        self.trouble: str | None = None  # why the last change failed
        self.founding_failure: UsageError | None = None
        self.is_paused = False  # by `p2pd pause`, which holds in the next run too
        self._home = home
        self._retry_at = 0.0
        self._listening: Listening | None = None
        self._signals: list[int] = []
        self._waiting = ExitStack()
        self._handlers = {number: signal.signal(number, self._on_signal) for number in daemon_signals()}

    def close(self) -> None:
        self._waiting.close()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @property
    def must_wait(self) -> bool:
        return time.monotonic() < self._retry_at

    def call_off(self) -> None:
        """The daemon is to stop for good."""
        self.departure, self._retry_at = None, math.inf

    def begin(self, departure: Departure) -> None:
        self.departure = departure
        with suppress(OSError):  # commands then find the daemon down for a moment
            self._waiting.enter_context(changing_runs(self._home))

    def commit(self, store: Store, event_log: EventLog) -> None:
        """Once the daemon's tasks have ended. If it fails, the node stays in its run."""
        assert self.departure
        self._listening = store.ledger.fact(LISTENING_FACT, Listening)
        try:
            leave_run(self._home, store, self.departure.failure, event_log.flush)
            self.trouble = None
        except (OSError, P2pdError) as error:
            self._try_later(error)

    def open_run(self, store: Store) -> None:
        """At every start, so that the founder's node finishes what a crash has interrupted."""
        manifest, self.founding_failure = store.ledger.manifest(), None
        if manifest is None or manifest.sequel is None:
            return
        log.info("in run", number=manifest.number, name=manifest.settings.name)
        if store.runs.own().opened == manifest.id and store.ledger.genesis() is None:
            try:
                carry_revocations(self._home, store)
                found_from_earlier_head(self._home, store)
            except OSError as error:  # a full disk passes, and must not cost the run its turn
                self._try_later(error)
            except P2pdError as error:
                log.error("run not founded", why=str(error))
                self.founding_failure = UsageError("bad_start", str(error))

    def same_ports(self, settings: NodeSettings) -> NodeSettings:
        """Where the system chose a port, peers must still find this node there."""
        last = self._listening
        return settings.replace(listen=last.bound) if last and last.setting == settings.listen else settings

    def end(self, store: Store, settings: NodeSettings) -> None:
        """Once the daemon is up, and takes signals again."""
        if self._listening and self._listening.setting == settings.listen:
            with suppress(OSError):
                store.ledger.set_fact(LISTENING_FACT, self._listening)
        self.departure = None
        self._waiting.close()
        while self._signals:
            signal.raise_signal(self._signals.pop(0))

    def _try_later(self, error: OSError | P2pdError) -> None:
        cause = f"its disk says `{error.strerror}`" if isinstance(error, OSError) else error.reason
        self.trouble = f"The node cannot go on to the next run ({cause}), and will try again."
        self._retry_at = time.monotonic() + RETRY_S
        log.error("run not changed", why=str(error), retry_in_s=RETRY_S)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if self.departure:
            self._signals.append(number)
        else:
            signal.signal(number, self._handlers[signal.Signals(number)])
            signal.raise_signal(number)
