"""What training learns from, and which fields of a record make it."""

import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from p2pd.core.text import printable

ExampleKind = Literal["passage", "ending", "text", "completion", "chat"]
FieldLayout = dict[str, str]  # for each role, the record's own name of the field

_LAYOUTS: tuple[FieldLayout, ...] = (
    {"text": "text"},
    {"prompt": "prompt", "completion": "completion"},
    {"messages": "messages"},
    {"messages": "conversations"},
    {"instruction": "instruction", "output": "output"},
    {"instruction": "instruction", "output": "response"},
    {"instruction": "prompt", "output": "response"},
    {"instruction": "question", "output": "answer"},
)
_BESIDE = {
    "instruction": (("input", "input"), ("input", "context"), ("system", "system")),
    "messages": (("system", "system"), ("tools", "tools")),
}
_BESIDE_CONTENT = ("name", "tool_call_id", "tool_calls")
_SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Example(NamedTuple):
    """Plain text comes as passages, and a file's last one is its ending."""

    kind: ExampleKind
    value: Any  # a string; [prompt, completion]; or {"messages": [...]}, perhaps with "tools"

    @property
    def is_empty(self) -> bool:
        """Whether it has nothing to learn from."""
        if self.kind == "chat":
            turns = (turn for turn in self.value["messages"] if turn["role"] == "assistant")
            return not any(turn["content"].strip() or "tool_calls" in turn for turn in turns)
        learnt = self.value[1] if self.kind == "completion" else self.value
        return not learnt.strip()

    @property
    def record(self) -> dict[str, Any]:
        """As a line of JSON Lines would have it."""
        if self.kind == "completion":
            return dict(zip(("prompt", "completion"), self.value, strict=True))
        return dict(self.value) if self.kind == "chat" else {"text": self.value}

    @property
    def characters(self) -> int:
        if self.kind == "chat":
            return sum(len(turn["content"]) for turn in self.value["messages"])
        return len(self.value[0]) + len(self.value[1]) if self.kind == "completion" else len(self.value)


class Broken(ValueError):
    """One record is unusable. The text completes "FILE, line N, ..."."""


class Unclear(Broken):
    """It is not clear which fields to learn from."""


def folded(name: str) -> str:
    return name.strip("\ufeff").strip().casefold()


def layouts(names: Iterable[str], chosen: Mapping[str, str]) -> list[FieldLayout]:
    """Every way to read a record with these fields."""
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(folded(name), []).append(name)
    found = []
    for wanted in [chosen] if chosen else _LAYOUTS:
        if not all(folded(name) in spellings for name in wanted.values()):
            continue
        extra = () if chosen else _BESIDE.get(next(iter(wanted)), ())
        roles = dict(wanted) | {role: name for role, name in reversed(extra) if name in spellings}
        ways: list[FieldLayout] = [{}]
        for role, name in roles.items():
            options = spellings[folded(name)]
            options = [name] if chosen and options.count(name) == 1 else options[:2]
            ways = [way | {role: option} for way in ways for option in options]
        found += ways
    return found


def layout_of(names: Sequence[str], chosen: Mapping[str, str]) -> FieldLayout:
    found = layouts(names, chosen)
    if len(found) == 1:
        return found[0]
    if found:
        ways = " or ".join(" + ".join(f"`{name}`" for name in way.values()) for way in found)
        raise Unclear(f"is ambiguous: it can be read by {printable(ways, 300)}")
    wanted = " and ".join(f"`{name}`" for name in chosen.values()) or "the fields of a known layout"
    raise Unclear(f"lacks {wanted}, and has: {printable(', '.join(filter(None, names)), 300) or 'none'}")


def example_of(record: Mapping[str, Any], layout: FieldLayout) -> Example:
    def text(role: str) -> str:
        return checked_text(record[layout[role]], layout[role]) if role in layout else ""

    if "text" in layout:
        return Example("text", text("text"))
    if "prompt" in layout:
        parts = [record[layout[role]] for role in ("prompt", "completion")]
        if not all(isinstance(part, list) for part in parts):
            return Example("completion", [text("prompt"), text("completion")])
        turns = _turns(parts[0] + parts[1], layout["prompt"])
    elif "messages" in layout:
        turns = _turns(record[layout["messages"]], layout["messages"])
    else:
        asked = "\n\n".join(part for part in (text("instruction"), text("input")) if part.strip())
        turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": text("output")}]
    if text("system").strip() and not (turns and turns[0]["role"] == "system"):
        turns.insert(0, {"role": "system", "content": text("system")})
    tools = _listed(record[layout["tools"]], layout["tools"]) if "tools" in layout else None
    return Example("chat", {"messages": turns} | ({"tools": _plain(tools)} if tools else {}))


def checked_text(value: object, name: str) -> str:
    """A spreadsheet does not tell null from empty, or 4 from "4", so no format may."""
    if not isinstance(value, str):
        if value is None or value != value:  # only NaN differs from itself
            return ""
        if type(value) not in (int, float):
            raise Broken(f"has {printable(repr(value), 40)} as its `{printable(name, 40)}`, not text")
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


def _listed(value: Any, name: str) -> list[Any]:
    """A table holds a list as JSON."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    try:
        items = json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        items = None
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        shown = printable(repr(value), 40)
        raise Broken(f"has {shown} as its `{printable(name, 40)}`, not a list of objects")
    return items


def _turns(value: Any, name: str) -> list[dict[str, Any]]:
    turns = []
    for number, item in enumerate(_listed(value, name), 1):
        message = {folded(key): part for key, part in item.items()}
        speaker = folded(str(message.get("role") or message.get("from") or ""))
        if (role := _SPEAKERS.get(speaker, speaker)) not in _ROLES:
            shown = f"the role `{printable(speaker, 40)}`" if speaker else "no `role`"
            raise Broken(f"has {shown} in message {number}; the roles are {', '.join(_ROLES)}")
        if not message.keys() & {"content", "value", "tool_calls"}:
            raise Broken(f"has no `content` in message {number}")
        content = message.get("content", message.get("value"))
        if isinstance(content, list):
            if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
                raise Broken(f"has a part that is not text in message {number}")
            content = "".join(part["text"] for part in content)
        more = {key: _plain(message[key]) for key in _BESIDE_CONTENT if message.get(key)}
        turns.append({"role": role, "content": checked_text(content, "content")} | more)
    return turns


def _plain(value: Any) -> Any:
    """As JSON would hold it, whatever types Parquet gave."""
    try:
        return json.loads(checked_text(json.dumps(value, default=str, ensure_ascii=False), "tools"))
    except RecursionError:
        raise Broken("is nested too deeply") from None
