"""A network that counts bytes, on lines of finite speed. Give it to a `World` as its `network`.

Messages have the lengths of their real encodings, and slices and stripes those of their real files. A host's
`rate` holds each way. What the simulator does not play of the wire is added as the constants below.
"""

from collections import Counter

from p2pd.net.gossip import MAX_GOSSIP_BYTES, MAX_PUSHED_BYTES, RELAYED_BURST_BYTES, RELAYED_BYTES_PER_S
from p2pd.rounds.messages import Records, Status, Want
from p2pd.tensors.exchange import max_bytes
from tests.simulation import records
from tests.simulation.network import Network, Port

FRAME_BYTES = 100  # Noise, yamux and TCP, for each message
GOSSIP_BYTES = 200  # its envelope and signature
TELEMETRY_BYTES = 300  # that a real candidate has besides
NOTES_BYTES = 400  # to want an artifact of one neighbour, hear that it has it, and unwant it
DESCRIPTOR_BYTES = 500
LINK_BYTES = 16_000  # each way: handshakes and admission, and the first peer records
_ID_BYTES = 66


class MeteredNetwork(Network):
    def __init__(self, world):
        super().__init__(world)
        self.sent, self.received = Counter(), Counter()
        self.head_bytes = max_bytes(world.genesis.exchanged, "fp32")
        world.delta_bytes = max_bytes(world.genesis.exchanged, world.manifest.settings.merge.codec)
        self._sizes = {}
        self._budgets = {}  # by host: bytes, and when
        self._free_at = Counter()  # by host and direction. Messages do not wait behind chunks.

    def port(self, host):
        return MeteredPort(host)

    def count(self, sender, receiver, size_bytes):
        self.sent[sender] += size_bytes
        self.received[receiver] += size_bytes

    def carry(self, sender, receiver, size_bytes):
        """Books both lines. Returns how long a transfer takes, behind all that is queued on them."""
        now = self._world.now
        self.count(sender, receiver, size_bytes)
        sender.up_free_at = max(now, sender.up_free_at) + size_bytes / sender.rate
        receiver.down_free_at = max(now, receiver.down_free_at) + size_bytes / receiver.rate
        return max(sender.up_free_at, receiver.down_free_at) - now

    def send(self, sender, receiver, message):
        if not (receiver.driver and self._passes(sender, receiver)):
            return
        size_bytes, now = FRAME_BYTES + self.size_of(message), self._world.now
        self.carry(sender, receiver, size_bytes)
        ends = (sender, "up"), (receiver, "down")
        for end in ends:
            self._free_at[end] = max(now, self._free_at[end]) + size_bytes / end[0].rate
        queued_s = max(self._free_at[end] for end in ends) - now
        self._deliver(self.latency_s() + queued_s, sender, receiver, message)

    def link_aside(self, host, other):
        super().link_aside(host, other)
        self.carry(host, other, LINK_BYTES)
        self.carry(other, host, LINK_BYTES)

    def _passes_on(self, host, via, gossip):
        size_bytes = FRAME_BYTES + GOSSIP_BYTES + self.size_of(gossip)
        others = [other for other in self.neighbours(host) if other is not via]
        if size_bytes > MAX_GOSSIP_BYTES:
            return False
        if size_bytes > MAX_PUSHED_BYTES:  # each gets one copy, and offers it on
            self.count(via, host, 0 if host is via else size_bytes)
            size_bytes = 2 * FRAME_BYTES
        if host is not via and not self._affords(host, size_bytes * len(others)):
            return False
        for other in others:
            self.count(host, other, size_bytes)
        return True

    def _affords(self, host, size_bytes):
        now = self._world.now
        left, since = self._budgets.get(host, (RELAYED_BURST_BYTES, now))
        left = min(RELAYED_BURST_BYTES, left + (now - since) * RELAYED_BYTES_PER_S)
        self._budgets[host] = left - size_bytes if size_bytes <= left else left, now
        return size_bytes <= left

    def size_of(self, message):
        """Encoding each message would take longer than all else, so like ones are encoded once."""
        if isinstance(message, Status):
            ids = len(message.open) + len(message.listed or ())
            return self._once("status", message, open=(), listed=None) + ids * _ID_BYTES
        if isinstance(message, Want):
            ids = len(message.candidates) + len(message.listed or ())
            return self._once("want", message, candidates=(), listed=None) + ids * _ID_BYTES
        if isinstance(message, Records):
            return self._of_records(message)
        if message.task:
            return self._once((message.task.plan_id, message.task.plan is None), message)
        if message.report:
            return len(message.encode())
        slicing = message.answer and message.answer.slicing
        return self._once(("slicing", slicing.slicing.count if slicing else 0), message)

    def _of_records(self, found):
        heads = sum(self._once(s.head.id, s) + TELEMETRY_BYTES * len(s.candidates) for s in found.heads)
        candidates = sum(self._once(s.candidate.id, s) + TELEMETRY_BYTES for s in found.candidates)
        intent = self._once(found.intent.intent.id, found.intent) if found.intent else 0
        others = (*found.amendments, *(found.presences or ()), *filter(None, [found.suspect]))
        return heads + candidates + intent + sum(len(each.encode()) for each in others)

    def _once(self, key, record, **without):
        if key not in self._sizes:
            self._sizes[key] = len((record.replace(**without) if without else record).encode())
        return self._sizes[key]


class MeteredPort(Port):
    def __init__(self, host):
        super().__init__(host)
        self._downloads = {}

    async def fetch(self, ref, *, patience_s, prefer, ask_all=True):
        """Two jobs that want one artifact share its download, as in the daemon."""
        host = self._host
        while (download := self._downloads.get(ref.id)) is not None:
            await download.wait()
        if host.artifacts.has(ref.id):
            return True
        for other in self._network.donors_with(host, prefer, ask_all):
            self._network.count(host, other, NOTES_BYTES)
        self._downloads[ref.id] = host.runtime.flag()
        found = await super().fetch(ref, patience_s=patience_s, prefer=prefer, ask_all=ask_all)
        self._downloads.pop(ref.id).set()
        return found

    def _transfer_s(self, donor, ref):
        network = self._network
        size_bytes = network.head_bytes if ref.length == records.SYMBOLIC_BYTES else ref.length
        # A round trip each for the want, the descriptor and the chunks.
        return 6 * network.latency_s() + network.carry(donor, self._host, size_bytes + DESCRIPTOR_BYTES)
