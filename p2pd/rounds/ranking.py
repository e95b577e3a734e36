"""The order in which nodes may propose a tip's child."""

from collections.abc import Iterable, Set

from blake3 import blake3

from p2pd.core.records import SignedHead


def _shuffled(tip_id: str, peer_ids: Iterable[str]) -> list[str]:
    return sorted(peer_ids, key=lambda peer_id: blake3(f"{tip_id}{peer_id}".encode()).digest())


def punctual(tip: SignedHead) -> set[str]:
    """Who was on time for the tip, did not then fail to propose it, and has not said goodbye."""
    candidates = [each.candidate for each in tip.candidates]
    on_time = {each.author for each in candidates if each.start.round == tip.head.round - 1}
    return on_time - set(tip.passed_over) - {each.author for each in candidates if each.last}


def ranking(tip: SignedHead, trainers: set[str], leaving: Set[str] = frozenset()) -> list[str]:
    """The punctual come first, so the front of the order is the same for all, whoever they can see."""
    first = punctual(tip) - leaving
    return _shuffled(tip.head.id, first) + _shuffled(tip.head.id, trainers - first)
