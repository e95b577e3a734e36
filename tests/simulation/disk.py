"""What survives a simulated crash: a ledger and artifacts in memory, with symbolic tensors."""

import errno
from types import SimpleNamespace

from p2pd.core.errors import BranchRefusal, Refusal
from p2pd.core.holds import Holds
from p2pd.core.membership import Revocations
from p2pd.store.ledger import ChainEntry, Run
from tests.simulation import records, slices


class Disk:
    """Stands in for the `Store`."""

    def __init__(self, host):
        self.full = False
        self.ledger = Ledger(self, host)
        self.artifacts = Artifacts(self)
        self.checkpoints = SimpleNamespace(adopt=self.ledger.adopt, spare=())  # here every head is one
        self._host = host

    def keep_weights(self, weights):
        return self.artifacts.has(weights.id)

    def read(self):
        if self._host.driver:
            self._host.runtime.takes(self._host.disk_s)

    def write(self):
        self.read()
        if self.full:
            raise OSError(errno.ENOSPC, "No space left on device")


class Artifacts:
    def __init__(self, disk):
        self.ids = set()
        self.holds = Holds()
        self._disk = disk

    def has(self, artifact_id):
        return artifact_id in self.ids and artifact_id not in self.holds.condemned

    def has_all(self, refs):
        return all(self.has(ref.id) for ref in refs)

    def lengths(self):
        self._disk.read()
        return dict.fromkeys(self.ids, 1)

    def working_ids(self):
        return set()

    def add(self, *refs):
        self._disk.write()
        for ref in refs:
            self.ids.add(ref.id)
            self.holds.condemned.discard(ref.id)

    def remove(self, artifact_ids):
        self.ids -= artifact_ids & self.holds.condemned
        self.holds.condemned -= artifact_ids

    def remove_partial_downloads(self, _keep):
        pass


class Ledger:
    def __init__(self, disk, host):
        self.run = Run(host.world.manifest, host.world.genesis)
        self._host = host
        self.signed_tip = None
        self.by_id = {}  # candidates
        self._disk = disk
        self._heads = {}
        self._amendments = []
        self._displaced = ()
        self._facts = {}

    def genesis(self):
        return SimpleNamespace(genesis=self.run.genesis)

    def amendments(self):
        return self._amendments

    def revocations(self):
        return Revocations()  # for the network, which here admits everyone

    def add_amendment(self, signed, rollback=None):
        self._disk.write()
        if signed not in self._amendments:
            self._amendments.append(signed)
            self._host.world.referee.amended(signed.amendment)
        if rollback:
            self.adopt(rollback)

    def tip(self):
        return self.signed_tip and ChainEntry(self.signed_tip, None, None, False)

    def fact(self, name, _kind):
        return self._facts.get(name)

    def set_fact(self, name, record):
        self._disk.write()
        self._facts[name] = record

    def displaced(self):
        return [self._heads[head_id] for head_id in self._displaced]

    def add_heads(self, line):
        self._disk.write()
        for each in line:
            self._heads.setdefault(each.head.id, each)

    def adopt(self, signed, ancestors=(), displaced=()):
        self._disk.write()
        self._displaced = displaced
        if self.signed_tip is None or self.signed_tip.head.id != signed.head.id:
            self._host.world.referee.adopting(self._host, signed)
            self._host.adoptions.append((self._host.world.now, signed.head))
        for each in (*ancestors, signed):
            self._heads.setdefault(each.head.id, each)
        self.signed_tip = signed

    def head(self, head_id):
        return self._heads.get(head_id)

    def at_round(self, round_):
        tip = self.signed_tip.head
        line = self.ancestry(tip.id, tip.round - round_ + 1)
        return next((SimpleNamespace(signed=each) for each in line if each.head.round == round_), None)

    def ancestry(self, head_id, limit):
        line = []
        while len(line) < limit and (signed := self._heads.get(head_id)):
            line.append(signed)
            head_id = signed.head.parent
        return line

    def add_candidate(self, signed):
        self._disk.write()
        self.by_id[signed.candidate.id] = signed

    def own_work(self):
        line = self.ancestry(self.signed_tip.head.id, len(self._heads)) if self.signed_tip else []
        merged = (each.candidate for signed in line for each in signed.candidates)
        own = sum(each.work for each in merged if each.author == self._host.peer_id)
        return sum(cut.work for cut in self._host.cuts), own

    def has_candidate(self, candidate_id):
        return candidate_id in self.by_id

    def candidate(self, candidate_id):
        return self.by_id.get(candidate_id)

    def candidates(self, since_round):
        return [each for each in self.by_id.values() if each.candidate.start.round >= since_round]

    def forget_candidates(self, before_round, keep):
        keep = {*keep, *(cut.id for cut in self._host.cuts[-1:])}
        keep |= {each.candidate.id for each in self.candidates(before_round)}
        self.by_id = {id_: each for id_, each in self.by_id.items() if id_ in keep}

    # Old heads play no part in rounds.

    def pinned(self):
        return []

    def best(self):
        return None

    held_weights, above_gap, compact = pinned, best, best


class Tensors:
    """Stands in for the `Merger` and the `Screener`."""

    def __init__(self, host):
        self._host = host
        self._artifacts = host.disk.artifacts

    def inputs_sound(self, recipe, only_on_disk=False):
        return self._artifacts.has_all(recipe.inputs)

    def store(self, recipe, hold, expected):
        self._host.runtime.takes(self._host.merge_s)
        if not self.inputs_sound(recipe):
            raise FileNotFoundError(recipe.parent.id)
        for branch in recipe.branches:
            self.screen_branch(branch.head, recipe.parent)
        refs = self._host.merge(recipe.parent, recipe.contributions, recipe.branches)
        if not slices.are_right(self._host.world, recipe):
            refs = records.wrong_merge(recipe.parent, recipe.contributions, recipe.branches)
        if expected in (None, refs):
            hold.add(*refs)
            self._artifacts.add(*refs)
        return refs

    def screen_branch(self, branch, _tip):
        if branch.id in self._host.world.poisoned:
            raise BranchRefusal("harmful_branch", "It is far from the tip.", branch.id)

    def candidate(self, candidate):
        if candidate.id in self._host.world.poisoned:
            raise Refusal("not_finite", "It holds a NaN.")

    def head(self, _head):
        pass
