"""Packing examples into rows of one length."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from p2pd.core.records import LOTS
from p2pd.data.encoding import IGNORED, Encoder, Piece, PiecePair
from p2pd.data.examples import Example
from p2pd.data.files import bad_data

_CHOICE = 32  # examples in hand, among which one is sought that fits the rest of a row
_BARREN_BLOCKS = 2 * LOTS


class Packer:
    """Makes batches, and holds the pieces that are read but not yet in one.

    A batch is `[rows, length]` tokens if all of them count in the loss. Else it is `[rows, 3, length]`:
    tokens, labels, and positions that start anew with each example. Pairs have batches of their own:
    `[pairs, 2, 2, longest]`, for the chosen and the rejected side, each with tokens and labels.
    """

    def __init__(
        self,
        blocks: Iterable[list[Example]],
        encoder: Encoder,
        length: int,
        count_work: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`count_work` is told that of each block."""
        self.in_hand: list[Piece] = []
        self.pairs_in_hand: list[PiecePair] = []
        self._count_work = count_work
        self._blocks, self._encoder, self._length = iter(blocks), encoder, length

    def take(self, rows: int) -> np.ndarray:
        """Fewer rows only if the blocks run out, or give a batch of pairs first."""
        packed = []
        if len(self.pairs_in_hand) < rows:
            packed = [row for _ in range(rows) if (row := self._row(rows))]
        if self.pairs_in_hand and not packed:
            pairs, self.pairs_in_hand = self.pairs_in_hand[:rows], self.pairs_in_hand[rows:]
            return _side_by_side(pairs)
        if all(sum(len(p.tokens) for p in row if p.labels is None) == self._length for row in packed):
            return np.array([np.concatenate([piece.tokens for piece in row]) for row in packed], np.int64)
        batch = np.zeros((len(packed), 3, self._length), np.int64)
        batch[:, 1] = IGNORED
        for planes, pieces in zip(batch, packed, strict=True):
            at = 0
            for tokens, labels in pieces:
                planes[0, at : at + len(tokens)] = tokens
                planes[1, at + 1 : at + len(tokens)] = (tokens if labels is None else labels)[1:]
                planes[2, at:] = np.arange(self._length - at)
                at += len(tokens)
        return batch

    def _row(self, rows: int) -> list[Piece]:
        row: list[Piece] = []
        room = self._length
        while room and self._draw(rows):
            # The oldest opens the row, so that none waits for ever. Then the longest that fits.
            at = 0
            if row and self.in_hand[0].labels is not None:
                choice = enumerate(self.in_hand[:_CHOICE])
                fitting = [n for n, each in choice if each.labels is None or len(each.tokens) <= room]
                if not fitting:
                    break
                at = max(fitting, key=lambda n: len(self.in_hand[n].tokens))
            piece = self.in_hand.pop(at)
            if len(piece.tokens) > room:
                self.in_hand.insert(0, Piece(piece.tokens[room:]))
                piece = Piece(piece.tokens[:room])
            row.append(piece)
            room -= len(piece.tokens)
        return row

    def _draw(self, rows: int) -> bool:
        """Whether a piece is in hand. It reads no further while a batch of pairs is waiting."""
        barren = 0
        while not self.in_hand or (self.in_hand[0].labels is not None and len(self.in_hand) < _CHOICE):
            if len(self.pairs_in_hand) >= rows or (block := next(self._blocks, None)) is None:
                break
            pieces = list(self._encoder.pieces(block))
            self.in_hand += [each for each in pieces if isinstance(each, Piece) and len(each.tokens)]
            self.pairs_in_hand += [each for each in pieces if isinstance(each, PiecePair)]
            self._count_work(work := sum(map(piece_work, pieces)))
            barren = 0 if work else barren + 1
            if barren > _BARREN_BLOCKS:
                raise nothing_to_learn("`data`", self._length)
        return bool(self.in_hand)


def _side_by_side(pairs: Sequence[PiecePair]) -> np.ndarray:
    longest = max(len(side.tokens) for pair in pairs for side in pair)
    batch = np.zeros((len(pairs), 2, 2, longest), np.int64)
    batch[:, :, 1] = IGNORED
    for rows, pair in zip(batch, pairs, strict=True):
        for planes, side in zip(rows, pair, strict=True):
            planes[:, : len(side.tokens)] = side
    return batch


def piece_work(piece: Piece | PiecePair) -> int:
    if isinstance(piece, PiecePair):
        return sum(map(piece_work, piece))
    return len(piece.tokens) if piece.labels is None else int((piece.labels[1:] != IGNORED).sum())


def holds_pairs(batch: Any) -> bool:
    return bool(batch.ndim == 4)


def work_in(batch: Any) -> int:
    """The tokens that count in the loss."""
    return int(batch.shape[0] * batch.shape[1] if batch.ndim == 2 else (batch[..., 1, :] != IGNORED).sum())


def nothing_to_learn(what: str, length: int) -> Exception:
    return bad_data(
        f"No example in {what} has anything to learn from in its first {length} tokens.",
        "Shorten the prompts, or found a run with a greater `sequence_length`.",
    )
