"""Splitting one dataset among the nodes that hold it, with no coordinator.

Its blocks are dealt into lots. Every candidate says which lots its author knows to be taken in this pass,
and those claims only ever add up, so their order and their loss do no harm. Each node has a pseudo-random
liking for each lot, and takes the free one that it likes most above every other holder. So nodes start far
apart, and one that runs out, or whose peer has left, goes on into what the others would reach last.
"""

import math
from collections.abc import Iterator, Mapping
from statistics import median

import numpy as np
from blake3 import blake3

from p2pd.core.canonical import Count, Record, digest
from p2pd.core.records import LOTS, MAX_PASSES, Claim, Coverage
from p2pd.data.examples import Example
from p2pd.data.spool import Spool


class Place(Record):
    """Where a reader is, for going on after a restart."""

    coverage: Coverage
    block: Count | None = None  # the next one of the lot in hand


class ShareReader:
    """An endless stream of blocks, for one rank of one node."""

    def __init__(self, spool: Spool, run: str, peer_id: str, rank: int = 0, ranks: int = 1) -> None:
        self._spool, self._me = spool, peer_id
        self._rank, self._ranks = rank, ranks
        self._lots = min(LOTS, spool.state.blocks)
        # Salted with the run, so that it says nothing outside it.
        self._dataset = digest("dataset", [run, spool.state.identity])[:16]
        self._passes = self._taken = 0
        self._block: int | None = None
        self._order: list[int] = []
        self._paces: dict[str, int] = {}

    @property
    def holders(self) -> set[str]:
        """The other nodes that train on this dataset."""
        return self._paces.keys() - {self._me}

    @property
    def coverage(self) -> Coverage:
        return Coverage(dataset=self._dataset, passes=self._passes, taken=f"{self._taken:x}")

    @property
    def place(self) -> Place:
        return Place(coverage=self.coverage, block=self._block)

    def seek(self, place: Place) -> bool:
        """Go on from a saved place, if that is in this dataset."""
        if fits := place.coverage.dataset == self._dataset:
            self.add(place.coverage)
            self._block = place.block
        return fits

    def add(self, coverage: Coverage) -> None:
        """Leave alone what someone else has taken."""
        if coverage.dataset != self._dataset or coverage.passes < self._passes:
            return
        if coverage.passes > self._passes:
            self._passes, self._taken, self._order = coverage.passes, 0, []
        self._taken |= int(coverage.taken, 16)

    def hear(self, claims: Mapping[str, Claim], *, in_turns: bool = False) -> None:
        """`claims` has the latest of each node that has trained lately, this one too.

        Nodes with several datasets claim them `in_turns`, so one that now names another still holds this.
        """
        for claim in claims.values():
            self.add(claim.coverage)
        paces = {peer: each.work for peer, each in claims.items() if each.coverage.dataset == self._dataset}
        if in_turns:
            paces |= {peer: claims[peer].work for peer in self._paces if peer in claims}
        if paces != self._paces:
            self._paces, self._order = paces, []

    def __iter__(self) -> Iterator[list[Example]]:
        while True:
            if self._block is None:
                self._block = self._take_lot()
            block = self._spool.block(self._block)
            self._block = None if block is None else self._block + self._lots
            if block:
                yield block

    def _take_lot(self) -> int:
        while True:
            self._order = self._order or self._by_preference()
            while self._order:
                lot = self._order.pop()
                if not self._taken & (1 << lot):
                    self._taken |= 1 << lot
                    return lot
            self._passes, self._taken = min(self._passes + 1, MAX_PASSES), 0

    def _by_preference(self) -> list[int]:
        """The most wanted last. A node's ranks each keep to their own lots while there are any."""
        usual = median(self._paces.values()) if self._paces else 1

        def liking(peer_id: str) -> np.ndarray:
            """Gumbel noise on its log pace, so that its share of the lots fits its work."""
            stream = blake3(f"{self._dataset}/{self._passes}/{peer_id}".encode()).digest(4 * self._lots)
            liked: np.ndarray = -np.log(-np.log((np.frombuffer(stream, "<u4") + 0.5) / 2**32))
            liked += math.log(self._paces.get(peer_id, usual))
            return liked

        margin = liking(self._me)
        if self.holders:
            margin -= np.max([liking(peer) for peer in self.holders], 0)
        own = np.arange(self._lots) % self._ranks == self._rank
        return [int(lot) for lot in np.lexsort((margin, own))]
