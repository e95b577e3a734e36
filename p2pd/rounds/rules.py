"""The manifest's round settings as the owner's amendments have changed them, and fork choice."""

from dataclasses import dataclass, field, replace

from p2pd.core.manifest import RoundSettings
from p2pd.core.membership import Revocations
from p2pd.core.records import Amendment, Head
from p2pd.rounds.messages import TipSummary


@dataclass(frozen=True)
class Rules:
    window_s: float
    count: int | None
    min_peers: int
    amendments: int = 0
    last_amendment: str | None = None
    rollbacks: frozenset[str] = frozenset()
    revoked: Revocations = field(default_factory=Revocations)

    @classmethod
    def first(cls, settings: RoundSettings) -> "Rules":
        return cls(settings.window, settings.count, settings.min_peers)

    def amended(self, amendment: Amendment) -> "Rules":
        rollbacks = self.rollbacks
        if amendment.rollback:
            rollbacks |= {amendment.rollback}
        return replace(
            self,
            window_s=amendment.window or self.window_s,
            count=amendment.count or self.count,
            min_peers=amendment.min_peers or self.min_peers,
            amendments=amendment.number,
            last_amendment=amendment.id,
            rollbacks=rollbacks,
            revoked=self.revoked.plus(amendment.revoke_grant, amendment.revoke_peer),
        )

    def reached(self, head: Head | TipSummary) -> bool:
        return self.count is not None and head.round >= self.count

    def merit(self, head: Head | TipSummary) -> tuple[int, bool, int, int]:
        """Fork choice: the greatest wins. A finished chain outranks a heavier one, so a run stays over."""
        return head.epoch, self.reached(head), head.work, -int(head.id, 16)

    def prefers(self, head: Head | TipSummary, other: Head | None) -> bool:
        return other is None or (head.id != other.id and self.merit(head) > self.merit(other))
