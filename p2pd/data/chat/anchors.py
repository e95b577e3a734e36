"""Where each message's own words end in the rendered text.

The conversation is rendered a second time, with a number after each text in it. If taking the numbers out
gives the true text again, their places hold for it too. So nothing that a user wrote is ever searched for.
They are digits because those come through `tojson`, `upper` and `trim` unchanged.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from os.path import commonprefix
from typing import Any, Literal, NamedTuple

from p2pd.data.chat.template import Unwritable
from p2pd.data.examples import REASONING, Turn, reasoning_of

_INDEX_DIGITS = 7


class Slot(NamedTuple):
    """A text in a message."""

    turn: int
    part: Literal["reasoning", "content", "call"]
    words: str
    call: int = 0


class Anchor(NamedTuple):
    """A slot's words in the text. If the template changes them, it spans only their unchanged end."""

    start: int
    end: int
    slot: Slot


class Anchors:
    """Owns one conversation's numbered copy, and the places that rendering it has shown."""

    def __init__(self, messages: list[Turn], text: str, render: Callable[[list[Turn]], str]) -> None:
        self._messages, self._text, self._render = messages, text, render
        # Its first digit is in it only once, so it cannot overlap itself.
        self._key = next(key for n in count(0o40417352) if (key := f"9{n:o}") not in text)
        self._pattern = re.compile(rf"{self._key}(\d{{{_INDEX_DIGITS}}})")
        self._slots = list(_slots(messages))
        self._indexes = {slot: index for index, slot in enumerate(self._slots)}
        numbered = self._harmless(range(len(self._slots)))
        self.numbered = self._numbered(numbered)
        self.placed = [_anchor(text, end, self._slots[index]) for index, end in self._ends.items()]
        self.unwritten = [self._slots[index] for index in numbered if index not in self._ends]

    def after(self, anchor: Anchor | None, rendered: str) -> str | None:
        """What follows an anchor in another rendering of numbered messages. None if that lacks it."""
        if anchor is not None:
            _, found, rendered = rendered.partition(self._number(self._indexes[anchor.slot]))
            if not found:
                return None
        return self._pattern.sub("", rendered)

    def _harmless(self, indexes: Sequence[int]) -> list[int]:
        """Those that change nothing else. A template may look at how a text ends, or compare two names."""
        self._ends: dict[int, int] = {}
        kept: list[int] = []
        groups = [indexes]
        while groups:
            group = groups.pop()
            if (ends := self._ends_of([*kept, *group])) is not None:
                kept, self._ends = [*kept, *group], ends
            elif len(group) > 1:
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
        return kept

    def _ends_of(self, indexes: Sequence[int]) -> dict[int, int] | None:
        try:
            pieces = self._pattern.split(self._render(self._numbered(indexes)))
        except Unwritable:
            return None
        if "".join(pieces[::2]) != self._text:
            return None
        ends: dict[int, int] = {}
        at = 0
        for before, index in zip(pieces[::2], pieces[1::2], strict=False):
            at += len(before)
            ends.setdefault(int(index), at)  # a call's name may stand again over its result
        return ends

    def _numbered(self, indexes: Sequence[int]) -> list[Turn]:
        messages = [dict(message) for message in self._messages]
        for index in indexes:
            slot, number = self._slots[index], self._number(index)
            message = messages[slot.turn]
            if slot.part == "call":
                calls = message["tool_calls"] = list(message["tool_calls"])
                calls[slot.call] = _renamed(calls[slot.call], slot.words + number)
                continue
            for field in REASONING if slot.part == "reasoning" else ("content",):
                if isinstance(text := message.get(field), str) and (words := text.rstrip()):
                    message[field] = words + number + text[len(words) :]
        return messages

    def _number(self, index: int) -> str:
        return f"{self._key}{index:0{_INDEX_DIGITS}}"


def _renamed(call: dict[str, Any], name: str) -> dict[str, Any]:
    """Its name may stand in it, in its `function`, or in both."""
    call = call | {"name": name} if "name" in call else call
    return call | {"function": call["function"] | {"name": name}} if "function" in call else call


def _anchor(text: str, end: int, slot: Slot) -> Anchor:
    kept = slot.words
    if not text.endswith(kept, 0, end):
        kept = commonprefix([kept[::-1], text[max(0, end - len(kept)) : end][::-1]])  # noqa: RUF071
    return Anchor(end - len(kept), end, slot)


def _slots(messages: list[Turn]) -> Iterator[Slot]:
    for turn, message in enumerate(messages):
        if isinstance(thought := reasoning_of(message), str) and thought.strip():
            yield Slot(turn, "reasoning", thought.strip())
        if isinstance(content := message.get("content"), str) and content.strip():
            yield Slot(turn, "content", content.strip())
        for index, call in enumerate(message.get("tool_calls", ())):
            yield Slot(turn, "call", call.get("function", call)["name"], index)
