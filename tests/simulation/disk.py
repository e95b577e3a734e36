"""What survives a simulated crash. It answers the questions that the real pruning policy asks a ledger."""

from p2pd.rounds.messages import Records
from p2pd.store.ledger import ChainEntry


class Disk:
    def __init__(self):
        self.heads = {}
        self.tip = None
        self.candidates = {}
        self.amendments = []
        self.artifacts = set()
        self.full = False

    def holds(self, refs):
        return all(ref.id in self.artifacts for ref in refs)

    def store(self, refs):
        self.artifacts.update(ref.id for ref in refs)

    def adopt(self, signed, ancestors=()):
        for each in (*ancestors, signed):
            self.heads.setdefault(each.head.id, each)
        self.tip = signed

    def ancestry(self, head_id, limit):
        line = []
        while len(line) < limit and (signed := self.heads.get(head_id)):
            line.append(signed)
            head_id = signed.head.parent
        return line

    def supply(self, want):
        return Records(
            amendments=() if want.amendments_after is None else (*self.amendments[want.amendments_after :],),
            heads=tuple(self.ancestry(want.head, want.depth)),
            candidates=tuple(self.candidates[id_] for id_ in want.candidates if id_ in self.candidates),
        )

    def chain(self, limit):
        return [ChainEntry(each, None, None, False) for each in self.ancestry(self.tip.head.id, limit)[::-1]]

    # Old heads play no part in rounds.

    def pinned(self):
        return []

    def best(self):
        return None

    held_weights, oldest = pinned, best
