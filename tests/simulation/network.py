"""Who is connected to whom, and what happens to a message on its way."""

import heapq

from p2pd.core.errors import P2pdError
from tests.simulation import slices

DIAL_TIMEOUT_S = 8.0


class Network:
    def __init__(self, world):
        self.delay_s = 0.02
        self.jitter = 0.5  # of the delay; enough of it reorders messages
        self.loss = 0.0
        self.duplication = 0.0
        self.blocked = set()  # (sender, receiver): silently dropped, as by a firewall
        self._world = world
        self._wires = {}  # host: the hosts that it dials whenever both are up, in a dict for its order
        self._side_links = set()  # (runtime, runtime), so that a crash ends them

    def port(self, host):
        return Port(host)

    def wire(self, a, b):
        if a is not b:
            self._wires.setdefault(a, {})[b] = self._wires.setdefault(b, {})[a] = None

    def neighbours(self, host):
        return [other for other in self._wires.get(host, ()) if other.driver]

    def donors(self, host):
        """A transfer needs both directions."""
        blocked = self.blocked
        return [
            other
            for other in self._wires.get(host, ())
            if other.awake and not (blocked and ((host, other) in blocked or (other, host) in blocked))
        ]

    def is_linked(self, host, other):
        is_wired = other in self._wires.get(host, ())
        return other.driver is not None and (is_wired or (host.runtime, other.runtime) in self._side_links)

    def reaches(self, host, other):
        """Nobody relays here, so a blocked pair stays apart."""
        return other.awake and (host, other) not in self.blocked and (other, host) not in self.blocked

    def link_aside(self, host, other):
        self._side_links |= {(host.runtime, other.runtime), (other.runtime, host.runtime)}

    def donors_with(self, host, peer_id, ask_all):
        """A side link is used only for what is asked of that very peer."""
        other = self._world.by_id.get(peer_id)
        donors = [each for each in self.donors(host) if ask_all or each is other]
        is_aside = other is not None and (host.runtime, other.runtime) in self._side_links
        return [*donors, other] if is_aside and self.reaches(host, other) else donors

    def groups(self):
        """The sets of working hosts that can talk among themselves."""
        left = [host for host in self._world.hosts if host.awake and not host.disk.full]
        while left:
            group = [left.pop(0)]
            for host in group:
                found = [other for other in self.donors(host) if other in left]
                left = [other for other in left if other not in found]
                group += found
            yield group

    def cut(self, senders, receivers, *, both_ways=True):
        self.blocked |= {(a, b) for a in senders for b in receivers}
        if both_ways:
            self.blocked |= {(b, a) for a in senders for b in receivers}

    def heal(self):
        self.blocked.clear()

    def latency_s(self):
        return self.delay_s * (1 + self.jitter * self._world.random.random())

    def send(self, sender, receiver, message):
        if receiver.driver and self._passes(sender, receiver):
            self._deliver(self.latency_s(), sender, receiver, message)

    def gossip(self, author, message, first_hops=None):
        """Flood: each node passes on the first copy that reaches it."""
        hosts, reached, front = self._world.hosts, set(), [(0.0, author.index, author.index)]
        while front:
            delay_s, index, via = heapq.heappop(front)
            if (host := hosts[index]) in reached:
                continue
            reached.add(host)
            if host is not author:
                self._deliver(delay_s, hosts[via], host, message)
            if host.awake and self._passes_on(host, hosts[via], message):
                onward = first_hops if host is author and first_hops is not None else self.neighbours(host)
                for other in onward:
                    if other not in reached and self._passes(host, other):
                        heapq.heappush(front, (delay_s + self.latency_s(), other.index, index))

    def _passes_on(self, _host, _via, _gossip):
        return True

    def _passes(self, sender, receiver):
        if self.blocked and (sender, receiver) in self.blocked:
            return False
        return not self.loss or self._world.random.random() >= self.loss

    def _deliver(self, delay_s, sender, receiver, message):
        receiver.runtime.after(delay_s, receiver.receive, sender, message)
        if self.duplication and self._world.random.random() < self.duplication:
            receiver.runtime.after(delay_s + 20 * self.latency_s(), receiver.receive, sender, message)


class Port:
    """Stands in for one host's `Network` and `MessageSender`."""

    def __init__(self, host):
        self._host = host
        self._network = host.world.network

    @property
    def dials_only(self):
        return self._host.dials_only

    @property
    def bandwidth(self):
        return self._host.bandwidth

    def is_linked(self, peer_id):
        return self._network.is_linked(self._host, self._host.world.by_id[peer_id])

    async def link_aside(self, peer_id):
        host, network, other = self._host, self._network, self._host.world.by_id[peer_id]
        await host.runtime.sleep(8 * network.latency_s())  # two connections, each with its handshakes
        if not network.reaches(host, other):
            await host.runtime.sleep(DIAL_TIMEOUT_S if other.driver else 0)
            raise P2pdError("no_route", "Nothing answered.")
        network.link_aside(host, other)

    def set_revoked(self, _revoked):
        pass

    def send(self, peer_id, message):
        if self._host.awake:  # a fault may have stopped it in the middle of a turn
            self._network.send(self._host, self._host.world.by_id[peer_id], message)

    def announce(self, news):
        host = self._host
        if news.heads and host.announce_head:
            instead, host.announce_head = host.announce_head, None
            instead(host, news.heads[0])
        elif host.awake:
            self._network.gossip(host, news)

    async def fetch(self, ref, *, patience_s, prefer, ask_all=True):
        """From a neighbour that holds it, giving up after `patience_s`."""
        host, network = self._host, self._network
        deadline, pause_s = host.world.now + patience_s, network.delay_s
        while not host.artifacts.has(ref.id):
            if host.world.now > deadline:
                return False
            donors = network.donors_with(host, prefer, ask_all)
            if holders := [each for each in donors if each.artifacts.has(ref.id)]:
                now = host.world.now
                donor = min(holders, key=lambda each: max(now, each.up_free_at) + each.up_s)
                await host.runtime.sleep(self._transfer_s(donor, ref))
                if donor in network.donors_with(host, prefer, ask_all) and donor.artifacts.has(ref.id):
                    host.artifacts.add(ref)
            else:
                await host.runtime.sleep(pause_s)
                pause_s = min(1.0, 2 * pause_s)
        return True

    def _transfer_s(self, donor, ref):
        host, now = self._host, self._host.world.now
        share = slices.share_of_a_delta(host.world, ref)
        donor.up_free_at = max(now, donor.up_free_at) + share * donor.up_s
        host.down_free_at = max(now, host.down_free_at) + share * host.down_s
        queued_s = max(donor.up_free_at, host.down_free_at) - now
        return self._network.latency_s() + queued_s + max(host.transfer_s, donor.transfer_s)
