"""The part of `p2pd data --model` that needs the tokenizer."""

from collections import Counter
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from p2pd.data.dataset import PROBLEMS_KEPT, Dataset
from p2pd.data.encoding import IGNORED, Encoder, Piece, PiecePair
from p2pd.data.examples import Example
from p2pd.data.packing import piece_work

_QUANTILES = {"min": 0.0, "median": 0.5, "p95": 0.95, "max": 1.0}


class TokenSurvey:
    """Owns the lengths of the examples so far, and the tokens of those that are shown."""

    def __init__(self, tokenizer: Any, encoder: Encoder) -> None:
        self._tokenizer, self._encoder = tokenizer, encoder
        self._lengths: Counter[int] = Counter()
        self._tokens = self._work = 0
        self._shown: list[tuple[Piece, Piece | None]] = []

    def add(self, example: Example, *, show: bool) -> bool:
        """False if the template refuses it, and it is skipped."""
        if (whole := self._encoder.whole(example)) is None:
            return False
        sides = whole if isinstance(whole, PiecePair) else (whole, None)
        lengths = [len(side.tokens) for side in sides if side]
        self._lengths[max(lengths)] += 1
        self._tokens += sum(lengths)
        if fitted := self._encoder.fitted(whole):
            self._work += piece_work(fitted)
        if show:
            self._shown.append(sides)
        return True

    def report(self, dataset: Dataset) -> dict[str, Any]:
        encoder, found = self._encoder, dataset.summary
        if not self._lengths:
            raise encoder.refusal_of_all(dataset.pattern)
        return {
            "examples": found.examples - encoder.skipped,
            "unused_fields": found.unused(encoder.chats.mentions),
            "skipped": found.skipped + encoder.skipped,
            "problems": (found.problems + encoder.problems)[:PROBLEMS_KEPT],
            "tokens": self._tokens,
            "work": self._work,
            "lengths": {name: self._length_at(share) for name, share in _QUANTILES.items()},
            "sequence_length": encoder.length,
            "truncated": encoder.truncated,
            "cut_off": encoder.empty,
            "warnings": encoder.warnings,
            "token_ids": [chosen.tokens.tolist() for chosen, _ in self._shown],
            "rendered": [self._rendered(chosen) for chosen, _ in self._shown],
            "rendered_rejected": [rejected and self._rendered(rejected) for _, rejected in self._shown],
        }

    def _length_at(self, share: float) -> int:
        lengths, counts = zip(*sorted(self._lengths.items()), strict=True)
        return int(np.quantile(lengths, share, weights=counts, method="inverted_cdf"))

    def _rendered(self, piece: Piece) -> list[dict[str, Any]]:
        """Of a character in several tokens, the last has the text."""
        stream, backend = DecodeStream(skip_special_tokens=False), self._tokenizer.backend_tokenizer
        labels = piece.tokens if piece.labels is None else piece.labels
        return [
            {"text": stream.step(backend, token) or "", "counts": label != IGNORED}
            for token, label in zip(piece.tokens.tolist(), labels.tolist(), strict=True)
        ]
