"""A rank's endless stream of batches: its share of the node's data, from a place that can be resumed."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from p2pd.core.canonical import Record
from p2pd.core.config import NodeSettings
from p2pd.core.home import Home
from p2pd.core.records import Claim, Coverage
from p2pd.data.dataset import Dataset
from p2pd.data.encoding import Encoder, Piece
from p2pd.data.packing import Packer
from p2pd.data.sharing import Place, ShareReader
from p2pd.data.spool import Spool, block_characters, spooling
from p2pd.learner.ranks import Ranks, topology
from p2pd.learner.swarm import DataClaim, Swarm

_TOKEN_CHARACTERS = 4


class Position(Record):
    place: Place
    in_hand: tuple[tuple[list[int], list[int] | None], ...]  # tokens and labels that are read but not used


def spool_file(home: Home) -> Path:
    return home.learner_folder / "data.sqlite"


def preparing(home: Home, node: NodeSettings, length: int) -> AbstractContextManager[object]:
    """Check the start of the node's data, and keep its spool filling meanwhile."""
    assert node.data is not None
    if node.eval_data:
        Dataset(node.eval_data, node).check()
    return spooling(Dataset(node.data, node, node.eval_data), spool_file(home), block_characters(length))


class Batches:
    """Owns one rank's place in the data, and the tokens that it has read but not yet used."""

    def __init__(
        self, spool: Spool, tokenizer: Any, length: int, run: str, peer_id: str, skip_bad: bool = False
    ) -> None:
        self.resumed = False
        self._spool = spool
        self._reader = ShareReader(spool, run, peer_id, *topology())
        self._encoder = Encoder(tokenizer, length, skip_bad)
        self._packer = Packer(self._reader, self._encoder, length)

    @property
    def position(self) -> Position:
        in_hand = tuple(
            (tokens.tolist(), None if labels is None else labels.tolist())
            for tokens, labels in self._packer.in_hand
        )
        return Position(place=self._reader.place, in_hand=in_hand)

    def seek(self, position: Position) -> None:
        """Does nothing if the data has changed since."""
        if self._reader.seek(position.place):
            self.resumed = True
            self._packer.in_hand = [
                Piece(np.array(tokens), None if labels is None else np.array(labels))
                for tokens, labels in position.in_hand
            ]

    def take(self, rows: int) -> Tensor:
        return torch.from_numpy(self._packer.take(rows))

    def share(self, swarm: Swarm, ranks: Ranks) -> None:
        """Tell the other ranks and nodes what this one has taken, and hear what they have. Collective."""
        reader, encoder, state = self._reader, self._encoder, self._spool.state
        counts = encoder.skipped, encoder.truncated, encoder.empty
        told = ranks.gather((reader.coverage, *counts, self._packer.blocks_read, self._packer.work_read))
        coverages, skipped, truncated, empty, blocks_read, work_read = zip(*told, strict=True)
        for coverage in coverages:
            reader.add(coverage)
        reader.hear({peer: _as_record(claim) for peer, claim in swarm.data_claims.items()})
        coverage = reader.coverage
        swarm.claim_data(coverage.dataset, passes=coverage.passes, taken=int(coverage.taken, 16))
        if sum(work_read):
            swarm.record_dataset(
                coverage.dataset, max(1, sum(work_read) * state.all_blocks // sum(blocks_read))
            )
        elif self.resumed:  # from tokens that were in hand, so no block has been counted yet
            swarm.record_dataset(
                coverage.dataset, state.all_blocks * state.block_characters // _TOKEN_CHARACTERS
            )
        swarm.record_data(
            passes=coverage.passes,
            shared_with=len(reader.holders),
            skipped=state.skipped + sum(skipped),
            truncated=sum(truncated),
            empty=state.empty + sum(empty),
        )


def _as_record(claim: DataClaim) -> Claim:
    coverage = Coverage(dataset=claim.dataset, passes=claim.passes, taken=f"{claim.taken:x}")
    return Claim(coverage=coverage, work=claim.work)
