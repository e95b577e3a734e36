"""What directly connected peers last said about themselves."""

from collections.abc import Iterator
from dataclasses import dataclass

from p2pd.rounds.messages import Status

# Far longer than a status is fresh: a joiner does not know the run's pace, and a long download meets hiccups.
LEASE_S = 60.0


@dataclass(slots=True)
class Neighbour:
    status: Status | None = None
    fresh_until: float = float("-inf")
    # It offered a head and did not deliver. Time cannot clear that, or a node that hears several peers and
    # reaches none would go from one to the next, and count as syncing for ever.
    doubted: bool = False
    failed_at: float = float("-inf")


class Neighbours(dict[str, Neighbour]):
    def leases(self, now: float) -> frozenset[int]:
        """The rounds that they are catching up from."""
        statuses = (each.status for each in self.values() if now < each.fresh_until + LEASE_S)
        return frozenset(status.lease for status in statuses if status and status.lease is not None)

    def fresh(self, now: float) -> Iterator[tuple[str, Status]]:
        """A frozen peer keeps its connection, so only a recent status counts."""
        for peer_id, neighbour in self.items():
            if neighbour.status and now < neighbour.fresh_until:
                yield peer_id, neighbour.status
