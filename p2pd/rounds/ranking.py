"""The order in which nodes may propose a tip's child."""

from bisect import bisect_left, insort

from blake3 import blake3

from p2pd.core.records import SignedHead


def punctual(tip: SignedHead) -> set[str]:
    """Who was on time for the tip, did not then fail to propose it, and has not said goodbye."""
    candidates = [each.candidate for each in tip.candidates]
    on_time = {each.author for each in candidates if each.start.round == tip.head.round - 1}
    return (
        on_time
        - set(tip.head.passed_over or tip.passed_over)
        - {each.author for each in candidates if each.last}
    )


class Ranking:
    """One tip's order. The punctual come first, so its front is the same for all, whoever they can see.

    Among them, a striped tip's reducers come first: they have good lines, and links to every author.
    """

    def __init__(self, tip: SignedHead) -> None:
        self.punctual = punctual(tip)
        self._tip_id = tip.head.id
        self._reducers = {peer_id for stripe in tip.head.stripes or () for peer_id in stripe.reducers}
        self._keys: dict[str, tuple[bool, bool, bytes, str]] = {}
        self._order: list[tuple[bool, bool, bytes, str]] = []
        for peer_id in self.punctual:
            self.place(peer_id, in_front=True)

    def __len__(self) -> int:
        return len(self._order)

    def place(self, peer_id: str, *, in_front: bool) -> None:
        self.remove(peer_id)
        lot = blake3(f"{self._tip_id}{peer_id}".encode()).digest()
        self._keys[peer_id] = not in_front, peer_id not in self._reducers, lot, peer_id
        insort(self._order, self._keys[peer_id])

    def remove(self, peer_id: str) -> None:
        if peer_id in self._keys:
            del self._order[self.rank(peer_id)], self._keys[peer_id]

    def rank(self, peer_id: str) -> int:
        return bisect_left(self._order, self._keys[peer_id])

    def first(self, count: int) -> tuple[str, ...]:
        return tuple(peer_id for *_, peer_id in self._order[:count])
