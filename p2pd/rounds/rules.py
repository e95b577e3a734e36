"""The manifest's round settings as the owner's amendments have changed them, and fork choice."""

from dataclasses import dataclass, field, replace

from p2pd.core.budget import Budget
from p2pd.core.manifest import MAX_WEIGHT, Manifest, Window
from p2pd.core.membership import Revocations
from p2pd.core.records import Amendment, Head
from p2pd.rounds.messages import TipSummary
from p2pd.rounds.protocols import PROTOCOLS, Protocol


@dataclass(frozen=True)
class Rules:
    protocol: Protocol
    window: Window
    budget: Budget
    min_peers: int
    max_weight: float
    amendments: int = 0
    last_amendment: str | None = None
    rollbacks: frozenset[str] = frozenset()
    revoked: Revocations = field(default_factory=Revocations)

    @classmethod
    def first(cls, manifest: Manifest) -> "Rules":
        settings = manifest.settings.rounds
        limits = settings.min_peers, settings.max_weight or MAX_WEIGHT
        return cls(PROTOCOLS[manifest.version], settings.window, settings.budget, *limits)

    @property
    def count(self) -> int | None:
        return self.budget.count

    def amended(self, amendment: Amendment) -> "Rules":
        rollbacks = self.rollbacks
        if amendment.rollback:
            rollbacks |= {amendment.rollback}
        return replace(
            self,
            window=amendment.window or self.window,
            budget=amendment.budget if amendment.unit else self.budget,
            min_peers=amendment.min_peers or self.min_peers,
            max_weight=amendment.max_weight or self.max_weight,
            amendments=amendment.number,
            last_amendment=amendment.id,
            rollbacks=rollbacks,
            revoked=self.revoked.plus(amendment.revoke_grant, amendment.revoke_peer),
        )

    @property
    def seniority(self) -> tuple[int, int, int]:
        """Of rival lines of amendments the greatest holds. Rollbacks come first, since epochs count them."""
        return len(self.rollbacks), self.amendments, -int(self.last_amendment or "0", 16)

    def spent(self, head: Head) -> tuple[float, float] | None:
        """How much of the budget a chain has used, and the budget, in the same unit."""
        budget = self.budget
        if budget.count:
            return head.round, budget.count
        if budget.work:
            return head.work, budget.work
        if budget.epochs:
            return head.passes or 0.0, budget.epochs
        if budget.duration:
            return head.clock_s or 0.0, budget.duration
        return None

    def reached(self, head: Head) -> bool:
        spent = self.spent(head)
        return spent is not None and spent[0] >= spent[1]

    def progress(self, head: Head) -> float | None:
        spent = self.spent(head)
        return None if spent is None else min(1.0, spent[0] / spent[1])

    def expected_run_s(self, head: Head) -> float | None:
        """If it goes on as it has. None with a `count`, where shorter rounds would make a shorter run."""
        progress = self.progress(head)
        if self.budget.count or not progress or not head.clock_s:
            return None
        return head.clock_s / progress

    def merit(self, head: Head | TipSummary) -> tuple[int, bool, int, int]:
        """Fork choice: the greatest wins."""
        finished = self.protocol.finished_wins and self.count is not None and head.round >= self.count
        return head.epoch, finished, head.work, -int(head.id, 16)

    def prefers(self, head: Head | TipSummary, other: Head | None) -> bool:
        return other is None or (head.id != other.id and self.merit(head) > self.merit(other))
