"""Tokenizing: examples as tokens, and which of those count in the loss."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from p2pd.core.text import printable
from p2pd.data.examples import Example
from p2pd.data.files import bad_data

IGNORED = -100  # the label that transformers leaves out of the loss
Span = tuple[int, int]


class Piece(NamedTuple):
    """With labels it stays whole in one row. Without, every token counts, and it flows from row to row."""

    tokens: np.ndarray
    labels: np.ndarray | None = None


class Encoder:
    """A tokenizer, and the counts of the examples that it truncated, found empty or skipped."""

    def __init__(self, tokenizer: Any, length: int, skip_bad: bool = False) -> None:
        self.truncated = self.empty = self.skipped = 0
        self._tokenizer, self._length, self._skip_bad = tokenizer, length, skip_bad
        self._end: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def pieces(self, block: Sequence[Example]) -> Iterator[Piece]:
        for is_passage, examples in groupby(block, lambda example: example.kind == "passage"):
            if is_passage:
                yield Piece(np.array(self._encode("".join(each.value for each in examples), False).ids))
            else:
                yield from filter(None, map(self._piece, examples))

    def _piece(self, example: Example) -> Piece | None:
        if example.kind == "completion":
            prompt, completion = example.value
            return self._labelled(prompt + completion, [(len(prompt), len(prompt + completion))], True)
        if example.kind != "chat":
            ids = self._encode(example.value, example.kind == "text").ids
            return Piece(np.array(ids if ids[-1:] == self._end else ids + self._end))
        if not self._tokenizer.chat_template:
            return self._labelled(*self._plain_chat(example.value["messages"]), True)
        try:
            return self._labelled(*self._chat(**example.value), False)
        except (TemplateError, TypeError, ValueError) as error:
            if self._skip_bad:
                self.skipped += 1
                return None
            opening = printable(example.value["messages"][0]["content"], 60)
            raise bad_data(
                f'The chat template refuses the conversation that starts "{opening}":'
                f" {printable(str(error), 200).rstrip('.')}.",
                "Correct it, or set `skip_bad_records = true` in node.toml.",
            ) from None

    def _labelled(self, text: str, spans: list[Span], framed: bool) -> Piece | None:
        """`framed` adds the start and end tokens, which a chat template writes itself."""
        encoding = self._encode(text, framed)
        ids, (starts, ends) = encoding.ids, np.array(encoding.offsets).reshape(-1, 2).T
        # Some tokenizers trim a space from its token's offsets, which leaves them empty.
        starts = np.minimum(starts, ends - 1)
        learnt = np.zeros(len(ids), bool)
        for start, end in spans:
            learnt |= (ends > start) & (starts < end)
        if framed and self._end and spans[-1][1] == len(text):
            if ids[-1:] != self._end:
                ids, learnt = ids + self._end, np.append(learnt, True)
            learnt[-1] = True
        tokens = np.array(ids[: self._length])
        labels = np.where(learnt[: self._length], tokens, IGNORED)
        labels[:1] = IGNORED  # nothing of this example comes before it
        if (labels == IGNORED).all():
            self.empty += 1
            return None
        if len(ids) > self._length:
            self.truncated += 1
        return Piece(tokens, labels)

    def _chat(self, messages: list[dict[str, Any]], tools: Any = None) -> tuple[str, list[Span]]:
        """An assistant's turn is what the template writes for it after its own prompt to answer."""

        def rendered(count: int, prompt: bool = False) -> str:
            text: str = self._tokenizer.apply_chat_template(
                messages[:count], tools=tools, tokenize=False, add_generation_prompt=prompt
            )
            return text

        text, spans = rendered(len(messages)), []
        for index, turn in enumerate(messages):
            if turn["role"] != "assistant":
                continue
            before = rendered(index, prompt=True) if index else ""
            after = rendered(index + 1)
            if index and text.startswith(after) and after.startswith(before):
                spans.append((len(before), len(after)))
                continue
            # Some templates write the last turn differently, as those that drop earlier reasoning do.
            said = turn["content"].rpartition("</think>")[2].strip()
            start = text.find(said, max(spans[-1][1] if spans else 0, _shared(before, text)))
            if said and start >= 0:
                end = start + len(said)
                spans.append((start, end + _shared(after.rpartition(said)[2], text[end:])))
        return text, spans

    def _plain_chat(self, messages: list[dict[str, Any]]) -> tuple[str, list[Span]]:
        """For a base model, which has no template."""
        text, spans = "", []
        for turn in messages:
            speaker = f"{turn['role'].capitalize()}:"
            text = f"{text}\n{speaker}" if text else speaker
            start, text = len(text), f"{text} {turn['content']}"
            if turn["role"] == "assistant":
                text += self._tokenizer.eos_token or ""
                spans.append((start, len(text)))
        return text, spans

    def _encode(self, text: str, special: bool) -> Any:
        return self._tokenizer(text, add_special_tokens=special, verbose=False).encodings[0]


def _shared(one: str, other: str) -> int:
    """The length of their common start."""
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
