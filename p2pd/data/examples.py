"""What training learns from, and the checks that every value in it has passed."""

import json
import reprlib
import unicodedata
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from p2pd.core.text import printable

ExampleKind = Literal["passage", "ending", "text", "completion", "chat", "text_pair", "chat_pair"]
Turn = dict[str, Any]

# A turn's key for the fields that only a chat template can give a meaning. No digest covers them.
EXTRA = "extra"
REASONING = ("reasoning_content", "thinking", "reasoning")
MAX_DEPTH = 100
MAX_VALUES = 1 << 20
_TURN_LISTS = ("messages", "chosen", "rejected")
_STRING_NAMES = {"completion": ("prompt", "completion"), "text_pair": ("prompt", "chosen", "rejected")}


class Example(NamedTuple):
    """Plain text comes as passages, and a file's last one is its ending.

    `value` is a string; [prompt, completion]; [prompt, chosen, rejected]; or a conversation. That has
    "messages", and perhaps "tools", "documents" and "chat_template_kwargs". A pair adds the turns of
    "chosen" and "rejected". An assistant's turn with a "weight" of 0 is only context.
    """

    kind: ExampleKind
    value: Any
    origin: str = ""  # a conversation's "FILE, line N", since a template may refuse it much later

    @property
    def is_chat(self) -> bool:
        return self.kind in ("chat", "chat_pair")

    @property
    def is_pair(self) -> bool:
        return self.kind in ("text_pair", "chat_pair")

    @property
    def sides(self) -> tuple["Example", "Example"]:
        """A pair's chosen and rejected answers, each with the prompt."""
        if self.kind == "text_pair":
            prompt, chosen, rejected = self.value
            return Example("completion", [prompt, chosen]), Example("completion", [prompt, rejected])
        shared = {name: part for name, part in self.value.items() if name not in _TURN_LISTS}
        prompt, chosen, rejected = (self.value[name] for name in _TURN_LISTS)
        return (
            Example("chat", shared | {"messages": prompt + chosen}, self.origin),
            Example("chat", shared | {"messages": prompt + rejected}, self.origin),
        )

    @property
    def is_empty(self) -> bool:
        """Whether it has nothing to learn from."""
        if self.is_pair:
            chosen, rejected = self.sides
            return chosen.is_empty or chosen == rejected
        if self.kind == "chat":
            return not any(is_learnt(turn) and _says_anything(turn) for turn in self.turns)
        learnt = self.value[1] if self.kind == "completion" else self.value
        return not learnt.strip()

    @property
    def turns(self) -> Iterator[Turn]:
        return (turn for name in _TURN_LISTS for turn in self.value.get(name, ()))

    @property
    def identity(self) -> tuple[ExampleKind, Any]:
        """What digests and fingerprints cover."""
        if not self.is_chat or not any(EXTRA in turn for turn in self.turns):
            return self.kind, self.value
        lists = {name: self.value[name] for name in _TURN_LISTS if name in self.value}
        return self.kind, self.value | {name: list(map(_bare, turns)) for name, turns in lists.items()}

    @property
    def prompt(self) -> Any:
        """All that comes before the first answer."""
        if not self.is_chat:
            return self.value[0] if self.kind in _STRING_NAMES else self.value
        turns = self.value["messages"]
        first = next((index for index, turn in enumerate(turns) if is_learnt(turn)), len(turns))
        return [turn["content"] for turn in turns[:first]]

    @property
    def record(self) -> dict[str, Any]:
        """As a line of JSON Lines would have it."""
        if self.kind in _STRING_NAMES:
            return dict(zip(_STRING_NAMES[self.kind], self.value, strict=True))
        return dict(self.identity[1]) if self.is_chat else {"text": self.value}

    @property
    def characters(self) -> int:
        if self.is_chat:
            return sum(len(turn["content"]) + len(reasoning_of(turn)) for turn in self.turns)
        return sum(map(len, self.value)) if self.kind in _STRING_NAMES else len(self.value)


class Broken(ValueError):
    """One record is unusable. The text completes "FILE, line N, ..."."""


def is_learnt(turn: Turn) -> bool:
    return bool(turn["role"] == "assistant" and turn.get("weight") != 0)


def reasoning_of(turn: Turn) -> str:
    return next((turn[name] for name in REASONING if turn.get(name)), "")


def _says_anything(turn: Turn) -> bool:
    return bool(turn["content"].strip() or "tool_calls" in turn or reasoning_of(turn))


def _bare(turn: Turn) -> Turn:
    return {name: part for name, part in turn.items() if name != EXTRA}


def folded(name: str) -> str:
    return name.strip("\ufeff").strip().casefold()


def misfit(value: object, name: str, wanted: str) -> Broken:
    return Broken(f"has {printable(reprlib.repr(value), 40)} as its `{printable(name, 40)}`, not {wanted}")


def checked_text(value: object, name: str) -> str:
    """A spreadsheet does not tell null from empty, or 4 from "4", so no format may."""
    if not isinstance(value, str):
        if value is None or (type(value) is float and value != value):  # only NaN differs from itself
            return ""
        if type(value) not in (int, float):
            raise misfit(value, name, "text")
        return str(value)
    if "\0" in value:
        raise Broken("holds binary data")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise Broken(f"has half of a surrogate pair in its `{printable(name, 40)}`") from None
        value = unicodedata.normalize("NFC", value)
    return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value


def parsed(value: Any, name: str, wanted: str) -> Any:
    """A table holds a list or an object as JSON text, and nothing as an empty cell."""
    if not isinstance(value, str):
        return None if type(value) is float and value != value else value
    try:
        return json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError):
        raise misfit(value, name, wanted) from None


def checked_json(value: Any, name: str, *, padded: bool = False) -> Any:
    """As JSON would hold it, whatever types Parquet gave. `padded` drops the fields that are null."""
    _require_bounded(value, name)
    text = json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
    return json.loads(checked_text(text, name), object_hook=_without_nulls if padded else None)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _require_bounded(value: Any, name: str) -> None:
    level, count = [value], 0
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for each in level:
            if isinstance(each, dict | list | tuple):
                below += each.values() if isinstance(each, dict) else each
            elif type(each) is int and not -(1 << 63) <= each < 1 << 64:
                raise Broken(f"has a number of more than 64 bits in its `{printable(name, 40)}`")
        if (count := count + len(below)) > MAX_VALUES:
            raise Broken(f"has more than {MAX_VALUES:,} values in its `{printable(name, 40)}`")
        if not (level := below):
            return
    raise Broken(f"is nested too deeply in its `{printable(name, 40)}`")
