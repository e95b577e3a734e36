"""A rank's endless stream of batches: its share of the node's data, from a place that can be resumed."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import torch
from torch import Tensor

from p2pd.core.canonical import Record
from p2pd.core.records import Claim, Coverage
from p2pd.data.encoding import Encoder, Piece, PiecePair
from p2pd.data.mixing import Mix
from p2pd.data.packing import Packer
from p2pd.data.sharing import Place, ShareReader
from p2pd.data.spool import Spool
from p2pd.learner.ranks import Ranks, topology
from p2pd.learner.swarm import DataClaim, Swarm

_TOKEN_CHARACTERS = 4

StoredPiece = tuple[list[int], list[int] | None]  # tokens and labels


class Position(Record):
    place: Place  # in the first dataset
    in_hand: tuple[StoredPiece, ...]  # read but not used
    other_places: tuple[Place, ...] = ()
    pairs_in_hand: tuple[tuple[StoredPiece, StoredPiece], ...] = ()


class Batches:
    """Owns one rank's place in each dataset, and the tokens that it has read but not yet used."""

    def __init__(
        self,
        spools: Sequence[Spool],
        shares: Sequence[float | None],
        encoder: Encoder,
        run: str,
        peer_id: str,
    ) -> None:
        self.resumed = False
        self._spools, self._encoder = spools, encoder
        self._readers = [ShareReader(spool, run, peer_id, *topology()) for spool in spools]
        self._mix = Mix(self._readers, shares, [spool.state.all_blocks for spool in spools])
        self._packer = Packer(self._mix, encoder, encoder.length, self._mix.count)
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._ahead: tuple[Position, Future[list[Tensor]]] | None = None  # and the place before it

    @property
    def position(self) -> Position:
        """Before any step that was read ahead, so that a restart reads that again."""
        if self._ahead:
            return self._ahead[0]
        first, *others = (reader.place for reader in self._readers)
        pairs = self._packer.pairs_in_hand
        return Position(
            place=first,
            other_places=tuple(others),
            in_hand=tuple(map(_stored, self._packer.in_hand)),
            pairs_in_hand=tuple((_stored(chosen), _stored(rejected)) for chosen, rejected in pairs),
        )

    def seek(self, position: Position) -> None:
        """In each dataset that has not changed since. What was in hand is kept only if none has."""
        places = (position.place, *position.other_places)
        found = [any(reader.seek(place) for place in places) for reader in self._readers]
        if all(found) and len(found) == len(places):
            self.resumed = True
            self._packer.in_hand = list(map(_restored, position.in_hand))
            self._packer.pairs_in_hand = [PiecePair(*map(_restored, pair)) for pair in position.pairs_in_hand]

    def take(self, rows: int) -> Tensor:
        self._mix.sizes = [spool.state.all_blocks for spool in self._spools]
        return torch.from_numpy(self._packer.take(rows))

    def take_step(self, rows: int, count: int, *, ahead: bool = False) -> list[Tensor]:
        """A step's batches. With `ahead`, a thread reads and tokenizes the next step's meanwhile."""

        def read() -> list[Tensor]:
            return [self.take(rows) for _ in range(count)]

        step = self._ahead[1].result() if self._ahead else read()
        self._ahead = None
        if ahead:
            self._ahead = self.position, self._thread.submit(read)
        return step

    def share(self, swarm: Swarm, ranks: Ranks) -> None:
        """Tell the other ranks and nodes what this one has taken, and hear what they have. Collective."""
        if self._ahead:
            wait([self._ahead[1]])
        readers, encoder, mix = self._readers, self._encoder, self._mix
        counts = encoder.skipped, encoder.truncated, encoder.empty
        own = (
            [reader.coverage for reader in readers],
            counts,
            mix.blocks_read,
            mix.work_read,
            encoder.warnings,
        )
        coverages, all_counts, blocks_read, work_read, warnings = zip(*ranks.gather(own), strict=True)
        claims = {peer: _as_record(claim) for peer, claim in swarm.data_claims.items()}
        for index, reader in enumerate(readers):
            for of_a_rank in coverages:
                reader.add(of_a_rank[index])
            reader.hear(claims, in_turns=len(readers) > 1)
        # A candidate has room for one claim, so the datasets take turns.
        coverage = readers[swarm.cuts % len(readers)].coverage
        swarm.claim_data(coverage.dataset, passes=coverage.passes, taken=int(coverage.taken, 16))
        if np.any(work_read) or self.resumed:
            sizes = map(
                _pass_work, self._spools, np.sum(blocks_read, 0).tolist(), np.sum(work_read, 0).tolist()
            )
            swarm.record_dataset("+".join(sorted(reader.coverage.dataset for reader in readers)), sum(sizes))
        skipped, truncated, empty = np.sum(all_counts, 0).tolist()
        swarm.record_data(
            passes=min(reader.coverage.passes for reader in readers),
            shared_with=len(set().union(*(reader.holders for reader in readers))),
            skipped=skipped + sum(spool.state.skipped for spool in self._spools),
            truncated=truncated,
            empty=empty + sum(spool.state.empty for spool in self._spools),
            warnings=max(warnings, key=len),
        )


def _pass_work(spool: Spool, blocks_read: int, work_read: int) -> int:
    state = spool.state
    if not work_read:  # as after a restart, while it trains on what was in hand
        return state.all_blocks * state.block_characters // _TOKEN_CHARACTERS
    return max(1, work_read * state.all_blocks // blocks_read)


def _stored(piece: Piece) -> StoredPiece:
    return piece.tokens.tolist(), None if piece.labels is None else piece.labels.tolist()


def _restored(stored: StoredPiece) -> Piece:
    tokens, labels = stored
    return Piece(np.array(tokens), None if labels is None else np.array(labels))


def _as_record(claim: DataClaim) -> Claim:
    coverage = Coverage(dataset=claim.dataset, passes=claim.passes, taken=f"{claim.taken:x}")
    return Claim(coverage=coverage, work=claim.work)
