"""The order in which nodes may propose a tip's child."""

from collections.abc import Iterable

from blake3 import blake3

from p2pd.core.records import SignedHead


def _shuffled(tip_id: str, peer_ids: Iterable[str]) -> list[str]:
    return sorted(peer_ids, key=lambda peer_id: blake3(f"{tip_id}{peer_id}".encode()).digest())


def punctual(tip: SignedHead) -> set[str]:
    """Who was on time for the tip, and did not then fail to propose it."""
    on_time = {
        each.candidate.author for each in tip.candidates if each.candidate.start.round == tip.head.round - 1
    }
    return on_time - set(tip.passed_over)


def ranking(tip: SignedHead, trainers: set[str]) -> list[str]:
    """The punctual come first, so the front of the order is the same for all, whoever they can see."""
    first = punctual(tip)
    return _shuffled(tip.head.id, first) + _shuffled(tip.head.id, trainers - first)
