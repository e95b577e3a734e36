"""Which contributions to a buffer are out of line with the others.

A buffer travels as values, and no norm vouches for them: a node that scales its inputs wrongly has ordinary
deltas, and BatchNorm statistics that ruin the mean. Buffers are compared by their peak, since a maximum
never rounds, and so every node leaves out the same ones. protocols/artifacts.md specifies this.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_high, median_low
from typing import NamedTuple

from p2pd.tensors.codecs import Source
from p2pd.tensors.dtypes import Array

FAR = 16.0  # for a variance, inputs of four times the spread
MAX_LEAD = 32.0  # beyond that, a slow node's noise would explain any change


class BufferOffer(NamedTuple):
    """One contribution, with the tensors of its latest candidate."""

    author: object
    weight: float
    tensors: Mapping[str, Source]


@dataclass(frozen=True)
class Verdict:
    """One buffer's peaks. Those of the contributions are in their order."""

    parent: float
    usual: float
    peaks: tuple[float, ...]
    kept: tuple[bool, ...]

    def strays(self, index: int) -> bool:
        """Whether a contribution is left out for more than lagging behind a fast change."""
        peak = self.peaks[index]
        on_the_way = min(self.parent, self.usual) <= peak <= max(self.parent, self.usual)
        return not self.kept[index] and not on_the_way and is_far(peak, self.parent)


def is_far(peak: float, other: float) -> bool:
    return peak > FAR * other or other > FAR * peak


def screen_buffer(path: str, parent: Mapping[str, Array], offers: Sequence[BufferOffer]) -> Verdict:
    """At least one contribution is kept."""
    floor = _floor(path, parent)
    before = max(_peak(parent[path]), floor)
    peaks = [max(_peak(offer.tensors[path].components["values"]), floor) for offer in offers]
    usual = _usual(before, peaks, offers)
    usual_weight = max(offer.weight for offer, peak in zip(offers, peaks, strict=True) if peak == usual)
    kept = []
    for offer, peak in zip(offers, peaks, strict=True):
        # More steps take a running statistic further on the same way, so work explains a longer move.
        lead = min(max(offer.weight / usual_weight, 1.0), MAX_LEAD)
        reach = usual + (usual - before) * (lead - 1)
        kept.append(peak <= FAR * max(usual, reach) and min(usual, reach) <= FAR * peak)
    return Verdict(before, usual, tuple(peaks), tuple(kept))


def _peak(values: Array) -> float:
    # A NaN is for screening to refuse. Here it must only compare like a number.
    peak = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    return math.inf if math.isnan(peak) else peak


def _floor(path: str, parent: Mapping[str, Array]) -> float:
    """Honest means near zero differ by any factor, so a mean is never small beside its own spread."""
    variance = path.removesuffix("running_mean") + "running_var"
    if path.endswith("running_mean") and variance in parent:
        return math.sqrt(_peak(parent[variance])) / 4
    return 0.0


def _usual(before: float, peaks: Sequence[float], offers: Sequence[BufferOffer]) -> float:
    """The median by authors or that by weight. Where they differ, the parent breaks the tie."""
    by_author: dict[object, tuple[float, float]] = {}
    for offer, peak in zip(offers, peaks, strict=True):
        by_author[offer.author] = max((offer.weight, peak), by_author.get(offer.author, (0.0, 0.0)))
    votes = [peak for _, peak in by_author.values()]
    medians = median_low(votes), median_high(votes), _weighted_median(peaks, offers)
    return max(sorted(medians), key=lambda peak: _likeness(peak, before))


def _weighted_median(peaks: Sequence[float], offers: Sequence[BufferOffer]) -> float:
    ranked = sorted(zip(peaks, (offer.weight for offer in offers), strict=True))
    half, so_far = math.fsum(offer.weight for offer in offers) / 2, 0.0
    for peak, weight in ranked[:-1]:
        so_far += weight
        if so_far >= half:
            return peak
    return ranked[-1][0]


def _likeness(peak: float, other: float) -> float:
    return 1.0 if peak == other else min(peak, other) / max(peak, other)
