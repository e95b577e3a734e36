"""A swarm on a virtual clock. All chance comes from one seeded generator, so a run replays exactly."""

import heapq
import random
from collections import deque
from itertools import combinations, count, pairwise

from p2pd.core.records import Head
from p2pd.rounds.tree import MAX_REPLAY
from tests.simulation import records
from tests.simulation.host import Host
from tests.simulation.network import Network
from tests.simulation.referee import Referee


class World:
    def __init__(
        self, size, *, seed=0, protocol=2, window=10.0, auto=False, shape="full", network=Network, **settings
    ):
        """With `auto`, the nodes find their own window, and `window` only scales the machines' speeds.

        `settings` are those of `records.found`.
        """
        self.random = random.Random(seed)
        self.now = 0.0
        self.window_s = window
        self.protocol = protocol
        self.auto = auto
        settings["window"] = "auto" if auto else window
        self.manifest, self.genesis = records.found(f"seed {seed}", protocol, **settings)
        self.poisoned = set()  # candidates whose tensors fail screening
        self.delta_bytes = records.SYMBOLIC_BYTES
        self.network = network(self)
        self.referee = Referee(self)
        self.hosts = [Host(self, index) for index in range(size)]
        self.by_id = {host.peer_id: host for host in self.hosts}
        self._events = []
        self._due = deque()
        self._order = count()
        self._wire(shape)
        owner = self.hosts[0]
        first = records.sign(owner.credential, Head.first(self.genesis, protocol))
        owner.artifacts.add(*first.head.artifacts)
        owner.ledger.adopt(first)

    def start(self, hosts=None):
        for host in self.hosts if hosts is None else hosts:
            host.start()
        return self

    def after(self, delay_s, call, *arguments):
        if delay_s:
            heapq.heappush(self._events, (self.now + delay_s, next(self._order), call, arguments))
        else:
            self._due.append((call, arguments))

    def run(self, seconds):
        end, events, due = self.now + seconds, self._events, self._due
        while due or (events and events[0][0] <= end):
            if due:
                call, arguments = due.popleft()
            else:
                self.now, _, call, arguments = heapq.heappop(events)
            call(*arguments)
        self.now = end

    def until(self, condition, what, within_s=None):
        """Run until `condition` holds, and return how long that took."""
        started = self.now
        while not condition():
            assert self.now - started < (within_s or self.patience_s()), (
                f"no {what} from {started:.1f} s to {self.now:.1f} s: {self.hosts[:16]}"
            )
            self.run(self.window_s / 20)
        return self.now - started

    def until_round(self, round_, hosts=None):
        hosts = hosts or [host for host in self.hosts if host.awake]
        within_s = self.patience_s() * (1 + round_ / 5)
        self.until(lambda: all(h.tip and h.tip.round >= round_ for h in hosts), f"round {round_}", within_s)

    def until_agreed(self, hosts=None, within_s=None):
        hosts = hosts or [host for host in self.hosts if host.awake]
        return self.until(
            lambda: all(h.tip and h.tip.id == hosts[0].tip.id for h in hosts), "agreement", within_s
        )

    def patience_s(self):
        """Long enough for the longest replay over a thin link, and for every rank to have its turn."""
        steps = 30 if self.manifest.settings.rounds.window == "auto" else 4  # such a round is ten steps
        slowest_s = max(steps * host.step_s + MAX_REPLAY * (host.up_s + host.down_s) for host in self.hosts)
        turns_s = len(self.hosts) * max(1.0, self.window_s / 4)
        if self.manifest.settings.merge.stripe_above:  # two proposers in a row may fail twice each
            turns_s += 4 * (10 + 5 * self.window_s)
        return 60 + 15 * self.window_s + turns_s + len(self.hosts) * slowest_s

    def _wire(self, shape):
        hosts = self.hosts
        if shape == "full":
            pairs = combinations(hosts, 2)
        elif shape == "star":
            pairs = [(hosts[0], other) for other in hosts]
        elif shape == "line":
            pairs = pairwise(hosts)
        else:  # a random mesh, in which each node dials up to three that came before it
            pairs = [(h, o) for h in hosts for o in self.random.sample(hosts[: h.index], min(3, h.index))]
        for pair in pairs:
            self.network.wire(*pair)
