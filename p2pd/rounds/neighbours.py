"""What directly connected peers last said about themselves."""

from collections.abc import Iterator
from dataclasses import dataclass

from p2pd.rounds.messages import Status


@dataclass(slots=True)
class Neighbour:
    status: Status | None = None
    fresh_until: float = float("-inf")
    doubted_until: float = float("-inf")  # it offered a head and did not deliver


class Neighbours(dict[str, Neighbour]):
    def fresh(self, now: float) -> Iterator[tuple[str, Status]]:
        """A frozen peer keeps its connection, so only a recent status counts."""
        for peer_id, neighbour in self.items():
            if neighbour.status and now < neighbour.fresh_until:
                yield peer_id, neighbour.status
