"""An example's turns and tools in the form that one template takes."""

import json
from typing import Any

from p2pd.data.chat.template import ChatTemplate, Unwritable, as_parts
from p2pd.data.examples import EXTRA, Broken, Turn, checked_json, parsed


def message_for(template: ChatTemplate, turn: Turn, number: int) -> Turn:
    """Its content stays text here, where it can still be given an anchor."""
    extra = turn.get(EXTRA, {})
    message = {name: part for name, part in (extra | turn).items() if name != EXTRA and part is not None}
    if "content" in extra and extra["content"] is None:
        if not turn["content"] and not template.wants_content:
            del message["content"]
    elif "content" in extra and template.object_results != "failed":
        message["content"] = extra["content"]
    if "tool_calls" in turn:
        message["tool_calls"] = [_call_for(template, call, number) for call in turn["tool_calls"]]
    return message


def finished(template: ChatTemplate, messages: list[Turn]) -> list[Turn]:
    if not template.wants_parts:
        return messages
    return [
        each | {"content": as_parts(each["content"])} if isinstance(each.get("content"), str) else each
        for each in messages
    ]


def tools_for(template: ChatTemplate, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if all("function" in tool for tool in tools) or not template.wants_wrapped_tools:
        return tools
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _call_for(template: ChatTemplate, call: dict[str, Any], number: int) -> dict[str, Any]:
    call = {name: part for name, part in call.items() if part is not None}
    function = call.get("function", call)
    if (
        not isinstance(function, dict)
        or not isinstance(function.get("name"), str)
        or not function["name"].strip()
    ):
        raise Broken(f"has a tool call with no `name` in message {number}")
    arguments = function.get("arguments")
    if arguments is None:
        arguments = function.get("parameters") or {}
    if isinstance(arguments, str) and template.object_arguments == "written":
        try:
            arguments = checked_json(parsed(arguments.strip() or "{}", "arguments", "JSON"), "arguments")
        except Broken as cause:
            raise Unwritable(f"{cause}, in message {number}") from None
    elif not isinstance(arguments, str) and template.object_arguments == "failed":
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = function | {"arguments": arguments}
    if template.writes_whole_calls:
        return call | {"function": function} if "function" in call else function
    if "function" not in call:  # templates look for a bare call's fields in either place
        return function | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | {"type": call.get("type", "function"), "function": function}
