"""Telling when this node's own candidates are slow to leave it.

Such a node cuts no more until they have, and proposes nothing: further candidates would only queue up, and a
head that nobody else can recompute would hold all the others up.
"""

from collections.abc import Sequence

from p2pd.core.records import Candidate, Head
from p2pd.rounds.messages import Status
from p2pd.rounds.tree import Tree

_MOST = 2 / 3


def undelivered(own: Sequence[Candidate], statuses: Sequence[Status], tree: Tree) -> list[Candidate]:
    """Those that a neighbour has long been fetching, and that none holds."""
    arriving = {id_ for status in statuses for id_ in status.arriving or ()}
    held = {id_ for status in statuses for id_ in status.open}
    tips = [known.head for status in statuses if status.tip and (known := tree.known.get(status.tip.id))]
    return [
        candidate
        for candidate in own
        if candidate.id in arriving
        and candidate.id not in held
        and not any(tip.has_counted(candidate) for tip in tips)
    ]


def does_most_work(
    own_id: str, work_per_s: float, statuses: Sequence[Status], recent: Sequence[Head]
) -> bool:
    """Then it is the others who are behind, and waiting for them would cost more than they bring."""
    parts = [part for head in recent for part in head.contributions]
    own_work = sum(part.work for part in parts if part.author == own_id)
    others_per_s = sum(status.trainer.work_per_s for status in statuses if status.trainer)
    is_fastest = work_per_s >= _MOST * (work_per_s + others_per_s)
    return is_fastest and own_work >= _MOST * sum(part.work for part in parts)
