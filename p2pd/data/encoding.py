"""Tokenizing: examples as tokens, and which of those count in the loss."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from p2pd.core.errors import UsageError
from p2pd.data.chat.template import Span
from p2pd.data.chat.writer import ChatWriter, WrittenChat
from p2pd.data.dataset import PROBLEMS_KEPT, SKIP_BAD
from p2pd.data.examples import Broken, Example
from p2pd.data.files import bad_data

IGNORED = -100  # the label that transformers leaves out of the loss
_NOTES_KEPT = 16
_OTHER_TEMPLATE = "A run can name a `chat_template` of its own."


class Piece(NamedTuple):
    """With labels it stays whole in one row. Without, every token counts, and it flows from row to row."""

    tokens: np.ndarray
    labels: np.ndarray | None = None


class PiecePair(NamedTuple):
    chosen: Piece
    rejected: Piece


class Encoder:
    """A tokenizer, and the counts of the examples that it truncated, found empty or skipped.

    `stops` are the ids, besides the tokenizer's end token, at which the model ends an answer. `arguments`
    go to the chat template.
    """

    def __init__(
        self,
        tokenizer: Any,
        length: int,
        skip_bad: bool = False,
        stops: Sequence[int] = (),
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self.length = length
        self.truncated = self.empty = self.skipped = 0
        self.problems: list[str] = []  # of the first few that were skipped
        self._notes: dict[str, str] = {}  # each with where it first applied
        self._tokenizer, self._skip_bad = tokenizer, skip_bad
        self._start: int | None = tokenizer.bos_token_id
        self._end: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        named = tokenizer.convert_ids_to_tokens(
            [id_ for id_ in (*self._end, *stops) if 0 <= id_ < len(tokenizer)]
        )
        self.chats = ChatWriter(tokenizer, tuple(dict.fromkeys(filter(None, named))), arguments or {})

    @property
    def warnings(self) -> list[str]:
        """What the chat template has done so far that the user might not expect."""
        subject = "The chat template" if self._tokenizer.chat_template else "The plain form of a chat"
        return [f"{subject} {note}. It first does so in {origin}." for note, origin in self._notes.items()]

    def pieces(self, block: Sequence[Example]) -> Iterator[Piece | PiecePair]:
        for is_passage, examples in groupby(block, lambda example: example.kind == "passage"):
            if is_passage:
                yield Piece(np.array(self._encode("".join(each.value for each in examples), False).ids))
                continue
            for example in examples:
                if (whole := self.whole(example)) and (piece := self.fitted(whole)):
                    yield piece

    def whole(self, example: Example) -> Piece | PiecePair | None:
        """However long it is. None if it is skipped."""
        if example.is_pair:
            chosen, rejected = example.sides
            first = self._whole(chosen)
            second = first and self._whole(rejected)
            return PiecePair(first, second) if first and second else None
        return self._whole(example)

    def fitted(self, whole: Piece | PiecePair) -> Piece | PiecePair | None:
        """Truncated to a row. None if that leaves nothing to learn from."""
        if isinstance(whole, Piece) and whole.labels is None:
            return whole
        sides = whole if isinstance(whole, PiecePair) else [whole]
        cut = [Piece(*(plane[: self.length] for plane in side if plane is not None)) for side in sides]
        is_a_tie = len(cut) == 2 and np.array_equal(cut[0].tokens, cut[1].tokens)
        if is_a_tie or any(np.all(side.labels == IGNORED) for side in cut):
            self.empty += 1
            return None
        if any(len(side.tokens) > self.length for side in sides):
            self.truncated += 1
        return PiecePair(*cut) if isinstance(whole, PiecePair) else cut[0]

    def written(self, chat: Example) -> WrittenChat | None:
        """A conversation's text. None if the template refuses it, and such records are skipped."""
        try:
            written = self.chats.write(chat.value)
        except Broken as cause:
            problem = f"{chat.origin or 'A conversation'}, {cause}."
            if not self._skip_bad:
                raise bad_data(problem, f"{SKIP_BAD} {_OTHER_TEMPLATE}") from None
            self.skipped += 1
            self.problems = [*self.problems, problem][:PROBLEMS_KEPT]
            return None
        for note in written.notes:
            if len(self._notes) < _NOTES_KEPT:
                self._notes.setdefault(note, chat.origin)
        return written

    def refusal_of_all(self, place: str) -> UsageError:
        return bad_data(
            f"The chat template refuses every record that was read from {place}. {self.problems[0]}",
            f"Correct the data. {_OTHER_TEMPLATE}",
        )

    def _whole(self, example: Example) -> Piece | None:
        if example.kind == "completion":
            prompt, completion = example.value
            return self._labelled(prompt + completion, [(len(prompt), len(prompt + completion))], True)
        if example.kind == "chat":
            written = self.written(example)
            return written and self._labelled(written.text, written.answers, False)
        encoding = self._encode(example.value, example.kind == "text")
        ids = encoding.ids[self._once(encoding)]
        return Piece(np.array(ids if example.kind == "passage" or ids[-1:] == self._end else ids + self._end))

    def _labelled(self, text: str, spans: list[Span], framed: bool) -> Piece:
        """`framed` adds the start and end tokens, which a chat template writes itself."""
        encoding = self._encode(text, framed)
        kept = self._once(encoding) if framed else slice(None)
        ids = encoding.ids[kept]
        starts, ends = np.fromiter(chain.from_iterable(encoding.offsets[kept]), np.int64).reshape(-1, 2).T
        # Some tokenizers trim a space from its token's offsets, which leaves them empty.
        starts = np.maximum(np.minimum(starts, ends - 1), 0)
        inside = np.zeros(len(text) + 1, np.int64)
        for start, end in spans:
            inside[start + 1 : end + 1] = 1
        before = inside.cumsum()  # how many characters of answers lie before each place
        learnt = before[ends] > before[starts]
        if framed and self._end and spans and spans[-1][1] == len(text):
            if ids[-1:] != self._end:
                ids, learnt = ids + self._end, np.append(learnt, True)
            learnt[-1] = True
        tokens = np.array(ids, np.int64)
        labels = np.where(learnt, tokens, IGNORED)
        labels[:1] = IGNORED  # nothing of this example comes before it
        return Piece(tokens, labels)

    def _once(self, encoding: Any) -> slice:
        """Without a start or an end token that the tokenizer added to a text which has its own."""
        ids, sequences = encoding.ids, encoding.sequence_ids
        starts_twice = ids[:2] == [self._start] * 2 and sequences[0] is None
        ends_twice = len(ids) > 1 and ids[-2:] == self._end * 2 and sequences[-1] is None
        return slice(1 if starts_twice else None, -1 if ends_twice else None)

    def _encode(self, text: str, special: bool) -> Any:
        return self._tokenizer(text, add_special_tokens=special, verbose=False).encodings[0]
