"""What must hold whenever any node adopts a head. It shares no logic with the code that it judges."""

from tests.simulation import records


class Referee:
    def __init__(self, world):
        self.heads = {}  # every head that was adopted anywhere
        self.faulty = set()  # hosts whose own merges are wrong, and who are not judged
        self._finished_wins = world.protocol == 1
        self._counts = [world.manifest.settings.rounds.count]
        self._min_peers = [world.manifest.settings.rounds.min_peers]
        self._counted = {}  # head id: every (author, attach id, sequence) on its chain

    def amended(self, amendment):
        if amendment.number < len(self._counts):
            return
        self._counts.append(amendment.count or self._counts[-1])
        self._min_peers.append(amendment.min_peers or self._min_peers[-1])

    def standing(self, head, amendments=-1):
        count = self._counts[amendments]
        finished = self._finished_wins and count is not None and head.round >= count
        return head.epoch, finished, head.work, -int(head.id, 16)

    def adopting(self, host, signed):
        if host in self.faulty:
            return
        head, known = signed.head, len(host.ledger.amendments())
        assert host.artifacts.has_all(head.artifacts), f"{host} adopts a head without its bytes"
        assert not host.tip or self.standing(head, known) > self.standing(host.tip, known), (
            f"{host} leaves its tip for a worse head"
        )
        if head.id not in self.heads:
            self._judge(signed)
            self.heads[head.id] = signed

    def chain(self, head):
        """The signed heads from the start of its epoch to `head`."""
        line = []
        while (signed := self.heads.get(head.id if not line else line[-1].head.parent)) and (
            signed.head.epoch == head.epoch
        ):
            line.append(signed)
        return line[::-1]

    def _judge(self, signed):
        head = signed.head
        if head.momentum is None:  # the genesis, or a rollback
            self._counted[head.id] = frozenset()
            return
        assert head.parent in self.heads, "a head was adopted whose parent no sound node ever held"
        parent, count = self.heads[head.parent].head, self._counts[head.amendments]
        assert head.artifacts == records.merge(parent, head.contributions), "a wrong merge was adopted"
        assert count is None or head.round <= count, "a head is past the run's end"
        assert len({part.author for part in head.contributions}) >= self._min_peers[head.amendments]
        slots = [(c.author, c.attach_id, c.sequence) for c in (each.candidate for each in signed.candidates)]
        counted = self._counted[head.id] = self._counted[head.parent].union(slots)
        assert len(counted) == len(self._counted[head.parent]) + len(slots), "a candidate was counted twice"
