"""The manifest's round settings as the owner's amendments have changed them, and fork choice."""

from dataclasses import dataclass, replace

from p2pd.core.manifest import RoundSettings
from p2pd.core.membership import Credential
from p2pd.core.records import Amendment, Head
from p2pd.rounds.messages import Standing


@dataclass(frozen=True)
class Rules:
    window_s: float
    count: int | None
    min_peers: int
    amendments: int = 0
    rollbacks: frozenset[str] = frozenset()
    revoked_grants: frozenset[str] = frozenset()
    revoked_peers: frozenset[str] = frozenset()

    @classmethod
    def first(cls, settings: RoundSettings) -> "Rules":
        return cls(settings.window, settings.count, settings.min_peers)

    def amended(self, amendment: Amendment) -> "Rules":
        def plus(known: frozenset[str], new: str | None) -> frozenset[str]:
            return known | {new} if new else known

        return replace(
            self,
            window_s=amendment.window or self.window_s,
            count=amendment.count or self.count,
            min_peers=amendment.min_peers or self.min_peers,
            amendments=amendment.number,
            rollbacks=plus(self.rollbacks, amendment.rollback),
            revoked_grants=plus(self.revoked_grants, amendment.revoke_grant),
            revoked_peers=plus(self.revoked_peers, amendment.revoke_peer),
        )

    def revokes(self, credential: Credential) -> bool:
        return credential.peer_id in self.revoked_peers or credential.grant.id in self.revoked_grants

    def reached(self, head: Head | Standing) -> bool:
        return self.count is not None and head.round >= self.count

    def merit(self, head: Head | Standing) -> tuple[int, bool, int, int]:
        """Fork choice: the greatest wins. A finished chain outranks a heavier one, so a run stays over."""
        return head.epoch, self.reached(head), head.work, -int(head.id, 16)

    def prefers(self, head: Head | Standing, other: Head | None) -> bool:
        return other is None or (head.id != other.id and self.merit(head) > self.merit(other))
