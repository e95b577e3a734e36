"""From a record and its layout to an example."""

from collections.abc import Mapping
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from p2pd.data.examples import Broken, Example, Turn, checked_json, checked_text, misfit, parsed
from p2pd.data.layouts import FieldLayout
from p2pd.data.turns import history_in, holds_turns, objects_in, shows_padding, turns_in


class RecordReader:
    """One record's fields by their roles. It remembers which of them its example took."""

    def __init__(self, record: Mapping[str, Any], layout: FieldLayout, *, columnar: bool = False) -> None:
        self.used: set[str] = set()
        self._values = {role: record[name] for role, name in layout.items()}
        self._names = dict(layout)
        self._columnar = columnar

    def example(self) -> Example:
        values = self._values
        if "text" in values:
            return Example("text", self._text("text"))
        if "chosen" in values:
            return self._pair()
        if "messages" in values:
            turns = self._turns("messages")
        elif "instruction" in values:
            turns = self._instruction() + self._said("output", "assistant")
        elif holds_turns(values["prompt"]) or holds_turns(values["completion"]):
            turns = _as_context(self._said("prompt", "user")) + self._said("completion", "assistant")
        else:
            return Example("completion", [self._text("prompt"), self._text("completion")])
        return Example("chat", self._conversation(turns))

    def _pair(self) -> Example:
        values = self._values
        if isinstance(asked := values.get("prompt"), dict) and "messages" in asked:  # as OpenAI has it
            values |= {"prompt": asked["messages"], "tools": asked.get("tools")}
            self._names.setdefault("tools", self._names["prompt"])
        is_chat = any(holds_turns(values.get(role)) for role in ("prompt", "chosen", "rejected"))
        if not is_chat and "instruction" not in values and not self._text("system").strip():
            return _text_pair(self._text("prompt"), self._text("chosen"), self._text("rejected"))
        chosen, rejected = self._said("chosen", "assistant"), self._said("rejected", "assistant")
        if chosen and chosen[0]["role"] != "assistant":
            # Each side is the whole conversation, but may lack its start, such as a system message.
            given = self._turns("prompt") if holds_turns(values.get("prompt")) else []
            prompt = list(takewhile(lambda turn: turn != chosen[0], given))
        else:
            prompt = self._instruction() if "instruction" in values else self._said("prompt", "user")
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        prompt, chosen, rejected = prompt + chosen[:shared], chosen[shared:], rejected[shared:]
        if not prompt:
            raise Broken("has no prompt that `chosen` and `rejected` share")
        if not all(side and side[0]["role"] == "assistant" for side in (chosen, rejected)):
            raise Broken("has a `chosen` and a `rejected` that do not part at an assistant's turn")
        sides = {"chosen": chosen, "rejected": rejected}
        return Example("chat_pair", self._conversation(_as_context(prompt)) | sides)

    def _conversation(self, turns: list[Turn]) -> dict[str, Any]:
        if not (turns and turns[0]["role"] == "system") and (system := self._text("system")).strip():
            turns = [{"role": "system", "content": system}, *turns]
        more = {role: self._objects(role) for role in ("tools", "documents")}
        more["chat_template_kwargs"] = self._arguments()
        return {"messages": turns} | {name: value for name, value in more.items() if value}

    def _instruction(self) -> list[Turn]:
        earlier = history_in(self._take("history"), self._names.get("history", ""))
        if holds_turns(self._values["instruction"]):
            return earlier + _as_context(self._turns("instruction"))
        parts = self._text("instruction"), self._text("input")
        return [*earlier, {"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]

    def _said(self, role: str, speaker: str) -> list[Turn]:
        """A field that holds turns, or the text of one."""
        if holds_turns(self._values.get(role)):
            return self._turns(role)
        return [{"role": speaker, "content": self._text(role)}] if role in self._values else []

    def _turns(self, role: str) -> list[Turn]:
        return turns_in(self._take(role), self._names[role], self._padded)

    def _objects(self, role: str) -> Any:
        value = self._values.get(role)
        if value is None:
            self._take(role)
            return None
        try:
            items = objects_in(value, self._names[role])
        except Broken:
            if role == "tools" and "messages" in self._values:
                raise
            return None  # a column of that name which means something else; it is listed as unused
        self._take(role)
        if not items:
            return None
        is_text = isinstance(value, str) or any(isinstance(item, str) for item in value)
        return checked_json(items, self._names[role], padded=self._padded and not is_text)

    def _arguments(self) -> Any:
        name = self._names.get("arguments", "")
        if (value := parsed(self._take("arguments"), name, "an object")) is None:
            return None
        if not isinstance(value, dict):
            raise misfit(value, name, "an object")
        return checked_json(value, name, padded=True)

    def _text(self, role: str) -> str:
        return checked_text(self._take(role), self._names.get(role, role))

    def _take(self, role: str) -> Any:
        if role in self._names:
            self.used.add(self._names[role])
        return self._values.get(role)

    @property
    def _padded(self) -> bool:
        """Whether its nulls only stand for the fields of other records."""
        return self._columnar or any(map(shows_padding, self._values.values()))


def _as_context(turns: list[Turn]) -> list[Turn]:
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]


def _text_pair(prompt: str, chosen: str, rejected: str) -> Example:
    """With no prompt of its own, it is the whole words that both sides start with."""
    if not prompt:
        shared = commonprefix([chosen, rejected])  # noqa: RUF071 - these are no paths
        end = max(shared.rfind(" "), shared.rfind("\n") + 1)
        end = end or len(shared)
        prompt, chosen, rejected = shared[:end], chosen[end:], rejected[end:]
    return Example("text_pair", [prompt, chosen, rejected])
