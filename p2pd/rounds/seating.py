"""Who reduces which stripe. It is the proposer's choice, and no rule of validity looks at it.

Reducers keep their seats from round to round. So their links stay up, a slice that is slow in coming is there
for the next round, and one that had to be replaced stays replaced.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from statistics import median_high

from blake3 import blake3

from p2pd.core.genesis import Genesis
from p2pd.core.records import Head
from p2pd.core.stripes import MAX_STRIPES

MIN_STRIPE_VALUES = 4096
REDEAL_ROUNDS = 64  # then newcomers get seats, and those who were replaced another try
BANDWIDTH_RATIO = 4  # one under the median's by more gets no seat, and one over it by more counts as that


@dataclass(frozen=True)
class Seating:
    seats: tuple[tuple[str, ...], ...]  # for each stripe, up to two reducers
    capacities: Mapping[str, float]  # of those who may be given a further seat
    benched: frozenset[str] = frozenset()  # have failed on this tip
    took_s: float = 0.0  # a typical reducer, in an earlier try

    def spare(self, loads: Mapping[str, int], seated: Collection[str]) -> str | None:
        """The one that a further stripe would keep busy for the shortest time."""
        free = (id_ for id_ in self.capacities if id_ not in seated and id_ not in self.benched)
        return min(
            free, key=lambda id_: ((loads.get(id_, 0) + 1) / self.capacities[id_], _lot(id_)), default=None
        )


def most_stripes(genesis: Genesis) -> int:
    values = sum(math.prod(spec.shape) for spec in genesis.exchanged)
    return max(1, min(MAX_STRIPES, values // MIN_STRIPE_VALUES))


def seat(tip: Head, bandwidths: Mapping[str, int], barred: Collection[str], most: int) -> Seating:
    """`bandwidths` has the bytes a second of those who are known to be there now."""
    capacities = _capacities({id_: each for id_, each in bandwidths.items() if id_ not in barred})
    count = max(1, min(most, len(capacities) // 2))
    earlier = tip.stripes or ()
    # Slices are cut for one count, so it follows the swarm only roughly.
    is_about_right = 2 * count < 3 * len(earlier) <= 4 * count + 2
    if tip.round % REDEAL_ROUNDS == 0 or not is_about_right:
        return Seating(((),) * count, capacities)

    def stays(peer_id: str) -> bool:
        return peer_id in capacities or (peer_id not in bandwidths and peer_id not in barred)

    return Seating(tuple(tuple(filter(stays, stripe.reducers)) for stripe in earlier), capacities)


def loads_of(seats: Iterable[Iterable[str]]) -> Counter[str]:
    return Counter(peer_id for reducers in seats for peer_id in reducers)


def _capacities(bandwidths: Mapping[str, int]) -> dict[str, float]:
    usual = median_high([each for each in bandwidths.values() if each] or [1])
    least, most = usual / BANDWIDTH_RATIO, float(usual * BANDWIDTH_RATIO)
    fit = {id_: min(each, most) for id_, each in bandwidths.items() if each >= least}
    if len(fit) >= 3:
        return fit
    return dict.fromkeys(bandwidths, least) | fit  # a stripe needs two, and a third to decide between them


@lru_cache(maxsize=4096)
def _lot(peer_id: str) -> bytes:
    return blake3(peer_id.encode()).digest()
