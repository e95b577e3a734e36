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
    learning_rate: float | None = None  # if the owner has changed it
    patience: int = 0
    # The owner has finished the run: a head with so many amendments is the last.
    ends_after: int | None = None
    resumed_min_peers: int | None = None  # the last head then needs only one author

    @classmethod
    def first(cls, manifest: Manifest) -> "Rules":
        settings = manifest.settings.rounds
        limits = settings.min_peers, settings.max_weight or MAX_WEIGHT
        protocol, patience = PROTOCOLS[manifest.version], settings.patience or 0
        return cls(protocol, settings.window, settings.budget, *limits, patience=patience)

    @property
    def count(self) -> int | None:
        return self.budget.count

    def amended(self, amendment: Amendment) -> "Rules":
        rollbacks = self.rollbacks
        if amendment.rollback:
            rollbacks |= {amendment.rollback}
        ends_after = self._ends_after(amendment)
        min_peers = amendment.min_peers or self.resumed_min_peers or self.min_peers
        return replace(
            self,
            window=amendment.window or self.window,
            budget=amendment.budget if amendment.unit else self.budget,
            min_peers=min_peers if ends_after is None else 1,
            max_weight=amendment.max_weight or self.max_weight,
            amendments=amendment.number,
            last_amendment=amendment.id,
            rollbacks=rollbacks,
            revoked=self.revoked.plus(amendment.revoke_grant, amendment.revoke_peer),
            learning_rate=amendment.learning_rate or self.learning_rate,
            patience=self.patience if amendment.patience is None else amendment.patience,
            ends_after=ends_after,
            resumed_min_peers=None if ends_after is None else min_peers,
        )

    def _ends_after(self, amendment: Amendment) -> int | None:
        if amendment.finish == "tip":
            return 0
        if amendment.finish and self.ends_after is None:
            return amendment.number
        return None if amendment.unit or amendment.rollback else self.ends_after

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
        if self.ends_after is not None and head.amendments >= self.ends_after:
            return True
        spent = self.spent(head)
        return spent is not None and spent[0] >= spent[1]

    def progress(self, head: Head) -> float | None:
        spent = self.spent(head)
        if spent is None:
            return None
        return 1.0 if self.reached(head) else spent[0] / spent[1]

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
