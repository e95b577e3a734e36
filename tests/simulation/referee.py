"""The promises, checked from what was cut and merged. It knows nothing of fork choice or weighing."""

from tests.simulation import records


class Referee:
    def __init__(self, world):
        self.heads = {}  # every head that was adopted anywhere
        self.faulty = set()  # hosts whose own merges are wrong, and who are not judged
        self._world = world
        rounds = world.manifest.settings.rounds
        self._limits = {None: (rounds.count, rounds.min_peers)}  # by the last amendment's id or number
        self._finishes = set()  # the amendments that end the run with a head of any authors
        self._bits = {}  # a bit for each (author, attach id, sequence), in the order in which they were cut
        self._work = {}  # by bit
        self._contents = {}  # head id: the bits of all that its weights were made from

    def amended(self, amendment):
        chained = amendment.version > 1
        count, min_peers = self._limits[amendment.previous if chained else amendment.number - 1 or None]
        limits = amendment.count or count, amendment.min_peers or min_peers
        self._limits[amendment.id if chained else amendment.number] = limits
        self._finishes |= {amendment.id} if amendment.finish else set()

    def cut(self, candidate):
        bit = self._bits.setdefault(_slot(candidate), 1 << len(self._bits))
        self._work[bit] = candidate.work

    @property
    def cuts(self):
        return len(self._bits)

    def has_later_work(self, head, cuts):
        """Whether the head holds anything that was cut after the first so many."""
        return head.id in self._contents and self._contents[head.id] >> cuts > 0

    def adopting(self, host, signed):
        if host in self.faulty:
            return
        head = signed.head
        assert host.artifacts.has_all(head.artifacts), f"{host} adopts a head without its bytes"
        assert not host.tip or head.epoch >= host.tip.epoch, f"{host} undoes a rollback"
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

    def kept(self, head, cuts):
        """Of the work in `cuts` that no rollback has undone: how much the head holds, and all of it.

        Capped work is kept only as far as it counted.
        """
        shares, cuts = self._shares(head), [cut for cut in cuts if cut.start.epoch == head.epoch]
        return sum(cut.work * shares.get(cut.id, 0) for cut in cuts), sum(cut.work for cut in cuts)

    def could_gain(self, head, cuts):
        """Whether the head lacks any of `cuts` that a disk has not destroyed."""
        shares = self._shares(head)
        lacking = (cut for cut in cuts if cut.start.epoch == head.epoch and cut.id not in shares)
        return not all(map(self._is_destroyed, lacking))

    def _is_destroyed(self, cut):
        hosts, bit = self._world.hosts, self._bits[_slot(cut)]
        if not any(cut.delta.id in host.corrupted for host in hosts):
            return False
        is_merged = any(contents & bit for contents in self._contents.values())
        return not (is_merged or any(host.artifacts.has(cut.delta.id) for host in hosts))

    def _shares(self, head):
        """By candidate, how much of its work counted on the way to this head."""
        shares, seen, ahead = {}, set(), [head.id]
        while ahead:
            signed = self.heads.get(head_id := ahead.pop())
            if head_id in seen or signed is None or signed.head.momentum is None:
                continue
            seen.add(head_id)
            ahead += [signed.head.parent, *(each.head.id for each in signed.branches or ())]
            claimed = {each.candidate.id: each.candidate.work for each in signed.candidates}
            for part in signed.head.contributions:
                share = part.scale * part.work / sum(claimed[id_] for id_ in part.candidates)
                shares |= {id_: max(share, shares.get(id_, 0)) for id_ in part.candidates}
        return shares

    def _judge(self, signed):
        head, branches = signed.head, signed.branches or ()
        if head.momentum is None:  # the genesis, or a rollback
            self._contents[head.id] = 0
            return
        parents = [head.parent, *(each.head.id for each in branches)]
        assert all(id_ in self.heads for id_ in parents), "a head has a parent that no sound node ever held"
        assert all(self.heads[id_].head.epoch == head.epoch for id_ in parents), "a rollback was undone"
        merged = records.merge(self.heads[head.parent].head, head.contributions, branches)
        assert head.artifacts == merged, "a wrong merge was adopted"
        reduced = {each.candidate.id for each in signed.candidates if head.stripes}
        assert reduced.isdisjoint(self._world.poisoned), "reducers merged a NaN"
        count, min_peers = self._limits[head.last_amendment if head.version > 1 else head.amendments or None]
        min_peers = 1 if head.last_amendment in self._finishes else min_peers
        assert count is None or head.round <= count, "a head is past the run's end"
        authors = {part.author for part in head.contributions}
        excused = {host.peer_id for host in self._world.hosts if host.has_said_done or host.has_long_steps}
        assert len(authors | excused) >= min_peers, "a head has too few authors"
        contents = self._contents[head.parent]
        for each in signed.candidates:
            bit = self._bits[_slot(each.candidate)]
            assert not contents & bit, "a candidate was counted twice"
            contents |= bit
        for each in branches:  # a mean of two sides holds what both have only once
            contents |= self._contents[each.head.id]
        self._contents[head.id] = contents
        if branches and not head.epoch:
            held = sum(work for bit, work in self._work.items() if contents & bit)
            assert head.work <= held, "work was counted twice in a join"


def _slot(candidate):
    return candidate.author, candidate.attach_id, candidate.sequence
