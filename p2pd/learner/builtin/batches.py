"""Packing a corpus into batches of tokens, in an order that is a node's own and can be resumed."""

import math
import random
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from p2pd.core.canonical import Count, Record
from p2pd.core.errors import UsageError
from p2pd.learner.builtin.corpus import Corpus

# A block holds a few sequences: enough for most to be unbroken text, few enough to mix a batch.
_BLOCK_BYTES_PER_TOKEN = 8
_MIN_BLOCK_BYTES = 1024


class Position(Record):
    block: Count = 0  # how many blocks this rank has finished, over all passes
    token: Count = 0  # within the next one


def open_corpus(path: str, sequence_length: int, setting: str) -> Corpus:
    return Corpus(Path(path), max(_MIN_BLOCK_BYTES, _BLOCK_BYTES_PER_TOKEN * sequence_length), setting)


class Batches:
    """An endless stream. Each pass visits every block once, and the ranks take turns at them."""

    def __init__(self, corpus: Corpus, tokenizer: Any, seed: str, rank: int = 0, ranks: int = 1) -> None:
        self._corpus = corpus
        self._tokenizer = tokenizer
        self._seed, self._rank, self._ranks = seed, rank, ranks
        self.seek(Position())

    @property
    def position(self) -> Position:
        return Position(block=self._block, token=self._token)

    def seek(self, position: Position) -> None:
        self._block, self._token = position.block, position.token
        self._tokens = self._encode(self._block)

    def take(self, rows: int, length: int) -> Tensor:
        tokens: list[int] = []
        barren = 0
        while missing := rows * length - len(tokens):
            piece = self._tokens[self._token : self._token + missing]
            tokens += piece
            self._token += len(piece)
            barren = 0 if piece else barren + 1
            if barren > 64 * self._corpus.blocks:
                raise UsageError(
                    "bad_data", f"{self._corpus.path} gives no tokens.", "Name another file in node.toml."
                )
            if len(piece) < missing:
                self.seek(Position(block=self._block + 1))
        return torch.tensor(tokens).view(rows, length)

    def _encode(self, turn: int) -> list[int]:
        texts = self._corpus.texts(self._block_at(turn * self._ranks + self._rank))
        if not texts:
            return []
        records = self._corpus.has_records
        end = self._tokenizer.eos_token_id
        tokens = []
        for ids in self._tokenizer(texts, add_special_tokens=records, verbose=False)["input_ids"]:
            tokens += ids
            if records and end is not None and ids[-1:] != [end]:
                tokens.append(end)
        return tokens

    def _block_at(self, turn: int) -> int:
        """A stride that is coprime with the number of blocks shuffles them without a table."""
        blocks = self._corpus.blocks
        pass_, index = divmod(turn, blocks)
        draw = random.Random(f"{self._seed}/{pass_}")
        first, stride = draw.randrange(blocks), draw.randrange(blocks // 4, 3 * blocks // 4 + 1)
        while math.gcd(stride, blocks) != 1:
            stride += 1
        return (first + index * stride) % blocks
