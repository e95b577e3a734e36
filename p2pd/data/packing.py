"""Packing examples into rows of one length."""

import random
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from p2pd.core.records import LOTS
from p2pd.data.dataset import Dataset
from p2pd.data.encoding import IGNORED, Encoder, Piece
from p2pd.data.examples import Example
from p2pd.data.files import bad_data
from p2pd.data.spool import block_characters

_CHOICE = 32  # examples in hand, among which one is sought that fits the rest of a row
_BARREN_BLOCKS = 2 * LOTS


class Packer:
    """Makes batches, and holds the pieces that are read but not yet in one.

    A batch is `[rows, length]` tokens if all of them count in the loss. Else it is `[rows, 3, length]`:
    tokens, labels, and positions that start anew with each example.
    """

    def __init__(self, blocks: Iterable[list[Example]], encoder: Encoder, length: int) -> None:
        self.in_hand: list[Piece] = []
        self.blocks_read = self.work_read = 0
        self._blocks, self._encoder, self._length = iter(blocks), encoder, length

    def take(self, rows: int) -> np.ndarray:
        """Fewer rows only if the blocks run out."""
        packed = [row for _ in range(rows) if (row := self._row())]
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

    def _row(self) -> list[Piece]:
        row: list[Piece] = []
        room = self._length
        while room and self._draw():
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

    def _draw(self) -> bool:
        """Whether anything is left."""
        barren = 0
        while not self.in_hand or (self.in_hand[0].labels is not None and len(self.in_hand) < _CHOICE):
            if (block := next(self._blocks, None)) is None:
                break
            pieces = [piece for piece in self._encoder.pieces(block) if len(piece.tokens)]
            self.in_hand += pieces
            self.blocks_read += 1
            self.work_read += sum(map(_piece_work, pieces))
            barren = 0 if pieces else barren + 1
            if barren > _BARREN_BLOCKS:
                raise _nothing_to_learn("data", self._length)
        return bool(self.in_hand)


def _piece_work(piece: Piece) -> int:
    return len(piece.tokens) if piece.labels is None else int((piece.labels[1:] != IGNORED).sum())


def work_in(batch: Any) -> int:
    """The tokens that count in the loss."""
    return int(batch.shape[0] * batch.shape[1] if batch.ndim == 2 else (batch[:, 1] != IGNORED).sum())


def held_out_rows(dataset: Dataset, tokenizer: Any, rows: int, length: int) -> np.ndarray:
    """Up to `rows`, from all over the first megabytes. Equal examples give equal rows on every node."""
    blocks = list(islice(dataset.blocks(block_characters(length)), LOTS))
    random.Random(0).shuffle(blocks)
    batch = Packer(blocks, Encoder(tokenizer, length, dataset.settings.skip_bad_records), length).take(rows)
    if not len(batch):
        raise _nothing_to_learn("eval_data", length)
    return batch


def _nothing_to_learn(setting: str, length: int) -> Exception:
    return bad_data(
        f"No example in `{setting}` has anything to learn from in its first {length} tokens.",
        "Shorten the prompts, or found a run with a greater `sequence_length`.",
    )
