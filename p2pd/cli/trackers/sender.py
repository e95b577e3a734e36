"""Which runs go to a tracker, and when: once, or each round as it comes and from run to run."""

import shlex
import threading
import time
from collections.abc import Iterable

from p2pd.cli.common import say
from p2pd.cli.trackers.feed import Feed
from p2pd.core.home import Home
from p2pd.store.store import Store, has_head

_LOOK_S = 2.0
_HISTORY_S = 60.0


class CurveSender:
    """Opens a `Feed` for each run and epoch in turn, until `stopped` is set."""

    def __init__(self, home: Home, kind: str, where: str) -> None:
        self.stopped = threading.Event()
        self._home = home
        self._kind = kind
        self._where = where

    def send_once(self, run: str | None) -> None:
        with Store(self._home.at_run(run)) as store, self._feed(store) as feed:
            self._catch_up_and_say(feed)

    def complete(self, run_numbers: Iterable[int]) -> None:
        """Send what the tracker lacks of those runs, in silence."""
        for number in run_numbers:
            if self.stopped.is_set() or not has_head(self._home, number):
                continue
            with Store(self._home.at_run(str(number))) as store:
                feed = self._feed(store)
                if feed.is_behind():
                    with feed:
                        feed.catch_up()

    def follow(self, run: str | None) -> None:
        while not self.stopped.is_set():
            with Store(self._home.at_run(run)) as store:
                if not store.is_earlier_run:
                    self._wait_for_a_head(store)
                    self._wait_for_history(store)
                if not self.stopped.is_set():
                    run = str(self._follow_one(store))

    def _follow_one(self, store: Store) -> int:
        """Returns the run to open next. One that the node has just left comes again, for its last rounds."""
        with self._feed(store) as feed:
            self._catch_up_and_say(feed)
            while not store.is_earlier_run and feed.is_current() and not self.stopped.is_set():
                self.stopped.wait(_LOOK_S)
                self._wait_for_history(store)
                feed.catch_up()
        if not store.is_earlier_run:
            return feed.run_number
        present = store.runs.number
        later = range(feed.run_number + 1, present)
        return next((number for number in later if has_head(self._home, number)), present)

    def _feed(self, store: Store) -> Feed:
        return Feed(self._home, store, self._kind, self._where)

    def _catch_up_and_say(self, feed: Feed) -> None:
        rounds = feed.catch_up()
        say(f"Sent {rounds} new round(s) to {self._kind}, as {feed.name}.")
        if self._kind == "tensorboard":
            say(f"To see them: tensorboard --logdir {shlex.quote(str(feed.folder.parent))}")

    def _wait_for_a_head(self, store: Store) -> None:
        while store.ledger.tip() is None and not self.stopped.is_set():
            self.stopped.wait(_LOOK_S)

    def _wait_for_history(self, store: Store) -> None:
        """A node that joins or comes back takes the tip first, and a curve cannot be filled in behind it."""
        give_up_at = time.monotonic() + _HISTORY_S
        while store.ledger.above_gap() and time.monotonic() < give_up_at and not self.stopped.is_set():
            self.stopped.wait(_LOOK_S)
