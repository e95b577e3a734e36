"""Reading the turns of a conversation, as transformers, OpenAI, ShareGPT and Alpaca write them."""

import json
import re
from contextlib import suppress
from typing import Any

from p2pd.core.text import printable
from p2pd.data.examples import (
    EXTRA,
    MAX_VALUES,
    REASONING,
    Broken,
    Turn,
    checked_json,
    checked_text,
    folded,
    misfit,
    parsed,
)

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CALLERS = ("function_call", "tool_call")
_SPEAKERS = {
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_WEIGHTS = ("weight", "train", "training", "loss")
_TRUTHS = {"true": True, "false": False}
_DIGITS = {"1": True, "1.0": True, "0": False, "0.0": False}
_READ = {"role", "from", "content", "value", "tool_calls", "function_call", "name", "tool_call_id", *_WEIGHTS}
_TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_OBJECTS = "a list of objects"


def truth_of(value: object, *, digits: bool = True) -> bool | None:
    """None for what is neither true nor false."""
    word = folded(str(value)) if isinstance(value, str | int | float) else ""
    return _TRUTHS.get(word, _DIGITS.get(word) if digits else None)


def holds_turns(value: object) -> bool:
    """Whether a field that may be text is a list of turns, or one turn."""
    if isinstance(value, str):
        return bool(_TURNS_AS_TEXT.match(value) and re.search(r"""["'](role|from)["']\s*:""", value))
    return isinstance(value, list | dict)


def objects_in(value: Any, name: str) -> list[dict[str, Any]]:
    """The list, or each of its items, may be JSON text. One object stands for a list of one."""
    found = parsed(value, name, _OBJECTS)
    items = [] if found is None else [found] if isinstance(found, dict) else found
    if isinstance(items, list) and len(items) > MAX_VALUES:
        raise Broken(f"has more than {MAX_VALUES:,} values in its `{printable(name, 40)}`")
    if isinstance(items, list):
        items = [parsed(item, name, _OBJECTS) for item in items]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise misfit(value, name, _OBJECTS)
    return items


def shows_padding(value: Any) -> bool:
    """Whether turns or tools have a null that only a columnar file, before it was saved as JSON, puts there.

    No user calls tools, and no schema of a parameter is null.
    """
    items = (each for each in value if isinstance(each, dict)) if isinstance(value, list) else ()
    return any(
        (item.get("role") == "user" and item.get("tool_calls", ()) is None) or _has_null_parameter(item)
        for item in items
    )


def _has_null_parameter(tool: dict[str, Any]) -> bool:
    found = tool.get("function", tool)
    for name in ("parameters", "properties"):
        found = found.get(name) if isinstance(found, dict) else None
    return isinstance(found, dict) and None in found.values()


def turns_in(value: Any, name: str, padded: bool) -> list[Turn]:
    turns: list[Turn] = []
    for number, item in enumerate(objects_in(value, name), 1):
        message = {_field_name(str(key)): part for key, part in item.items()}
        speaker = folded(checked_text(message.get("role") or message.get("from"), "role"))
        turn = _turn(message, speaker, number, padded and not isinstance(value, str))
        if speaker in _CALLERS and turns and turns[-1]["role"] == "assistant" and not turn["content"]:
            # ShareGPT gives each call a message of its own, where a template wants one turn.
            turns[-1]["tool_calls"] = turns[-1].get("tool_calls", []) + turn["tool_calls"]
        else:
            turns.append(turn)
    return turns


def history_in(value: Any, name: str) -> list[Turn]:
    """Alpaca's earlier exchanges."""
    wanted = "a list of [question, answer] pairs"
    exchanges = parsed(value, name, wanted) or []
    if isinstance(exchanges, list) and all(isinstance(each, dict) for each in exchanges):
        return turns_in(exchanges, name, padded=False)
    if not isinstance(exchanges, list) or not all(
        type(each) is list and len(each) == 2 for each in exchanges
    ):
        raise misfit(value, name, wanted)
    return [
        {"role": role, "content": checked_text(said, name)}
        for exchange in exchanges
        for role, said in zip(("user", "assistant"), exchange, strict=True)
    ]


def _field_name(key: str) -> str:
    """A field that only a template knows keeps its spelling."""
    name = folded(key)
    return name if name in _READ or name in REASONING else key


def _turn(message: dict[str, Any], speaker: str, number: int, padded: bool) -> Turn:
    if (role := _SPEAKERS.get(speaker, speaker)) not in _ROLES:
        shown = f"the role `{printable(speaker, 40)}`" if speaker else "no `role`"
        raise Broken(f"has {shown} in message {number}; the roles are {', '.join(_ROLES)}")
    if not message.keys() & {"content", "value", "tool_calls", "function_call", *REASONING}:
        raise Broken(f"has no `content` in message {number}")
    content = message.get("content")
    if content is None:
        content = message.get("value")
    calls = _calls(message, padded)
    thoughts = {name: text for name in REASONING if isinstance(text := message.get(name), str) and text}
    extra = _extra({name: part for name, part in message.items() if name not in thoughts}, padded)
    extra |= dict.fromkeys(_idle_weights(message, role))
    if speaker in _CALLERS and not calls:
        content, calls = _spoken_calls(content, number)
    elif role == "tool" and isinstance(content, dict | list | bool) and not _are_parts(content):
        extra["content"] = checked_json(content, "content", padded=padded)
        content = json.dumps(extra["content"], ensure_ascii=False)
    elif isinstance(content, list):
        content, thought = _joined(content, number)
        thoughts |= {"reasoning_content": thought} if thought else {}
    if content is None and calls:
        extra["content"] = None  # some templates tell that from empty text

    turn: Turn = {"role": role, "content": checked_text(content, "content")}
    turn |= {
        name: checked_json(message[name], name) for name in ("name", "tool_call_id") if message.get(name)
    }
    turn |= {"tool_calls": calls} if calls else {}
    turn |= {name: checked_text(text, name) for name, text in thoughts.items()}
    if role == "assistant" and not _counts(message, number):
        turn["weight"] = 0
    return turn | {EXTRA: extra} if extra else turn


def _extra(message: dict[str, Any], padded: bool) -> dict[str, Any]:
    extra: dict[str, Any] = {}
    for name, value in message.items():
        if name not in _READ and value is not None:
            checked_text(name, "field's name")
            extra[name] = None  # so that it is listed, even if it is too odd for a template
            with suppress(Broken):
                extra[name] = checked_json(value, name, padded=padded)
    return extra


def _counts(message: dict[str, Any], number: int) -> bool:
    for name in _WEIGHTS:
        if message.get(name) not in (None, "") and (truth := truth_of(message[name])) is not None:
            return truth
    if message.get("weight") not in (None, ""):
        raise Broken(f"{misfit(message['weight'], 'weight', '0 or 1')}, in message {number}")
    return True


def _idle_weights(message: dict[str, Any], role: str) -> list[str]:
    """Those that are not honoured, and so are listed: only an answer can count, and only wholly."""
    honoured = (True, False) if role == "assistant" else (False,)
    given = (name for name in _WEIGHTS if message.get(name) not in (None, ""))
    return [name for name in given if truth_of(message[name]) not in honoured]


def _calls(message: dict[str, Any], padded: bool) -> list[dict[str, Any]]:
    name = "tool_calls" if message.get("tool_calls") else "function_call"
    if not (value := message.get(name)):
        return []
    padded = padded and not isinstance(value, str)
    calls: list[dict[str, Any]] = checked_json(objects_in(value, name), name, padded=padded)
    return calls if name == "tool_calls" else [{"type": "function", "function": call} for call in calls]


def _spoken_calls(content: Any, number: int) -> tuple[str | None, list[dict[str, Any]]]:
    """ShareGPT's calls are the text of a message, perhaps after its reasoning."""
    thought = None
    if isinstance(content, str) and (found := re.match(r"\s*<think>.*?</think>\s*", content, re.DOTALL)):
        thought, content = found[0], content[found.end() :]
    calls = checked_json(objects_in(content, "function_call"), "function_call")
    if not calls or not all("name" in call or "function" in call for call in calls):
        raise Broken(f"has a call with no `name` in message {number}")
    return thought, [call if "function" in call else {"type": "function", "function": call} for call in calls]


def _text_of(part: Any) -> str | None:
    if not isinstance(part, dict):
        return None
    text = part.get("text")
    if text is None and part.get("type") == "text":
        text = part.get("value", part.get("content"))
    return text if isinstance(text, str) else None


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(_text_of(part) is not None for part in content)


def _joined(parts: list[Any], number: int) -> tuple[str, str]:
    """Their text, and their reasoning."""
    said, thought = list[str](), list[str]()
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        text = part.get(kind) if kind in ("thinking", "reasoning") else None
        if isinstance(text, str) or (text := _text_of(part)) is not None:
            (thought if kind in ("thinking", "reasoning") else said).append(text)
        else:
            what = f" but `{printable(kind, 40)}`" if isinstance(kind, str) and kind != "text" else ""
            raise Broken(f"has a part that is not text{what} in message {number}")
    return "".join(said), "".join(thought)
