"""One chat template: rendering with it, and what it shows of its habits on a few made-up conversations."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError, TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from p2pd.core.errors import UsageError
from p2pd.core.text import printable
from p2pd.data.examples import Broken, Turn

Span = tuple[int, int]

_TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]"
_UNIT = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_FAULTS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"name": "zTool", "description": "A tool.", "parameters": _SCHEMA | {"required": ["key"]}}
_TOOLS = [{"type": "function", "function": _TOOL}]
_CALL_ID = "abcdef123"  # some templates want nine letters or digits


class Unwritable(Broken):
    """The template cannot write this conversation."""


class Ending(NamedTuple):
    """How a template ends an answer."""

    closers: tuple[str, ...]  # the tags of which one is last in it; none if only the next turn ends it
    follower: str | None  # the first tag of the next turn, if a last answer lacks only that turn


class ChatTemplate:
    """Owns a template's source, and what its made-up conversations have shown."""

    def __init__(self, source: str, arguments: Mapping[str, Any]) -> None:
        self.source, self._arguments = source, arguments
        self.has_marks = bool(re.search(r"\{%-?\s*generation\s*-?%\}", source))

    def render(
        self,
        messages: Sequence[Turn],
        inputs: Mapping[str, Any],
        *,
        prompt: bool = False,
        marks: bool = False,
    ) -> tuple[str, list[Span]]:
        """The text that `apply_chat_template` gives. With `marks`, also its generation blocks' spans."""
        try:
            texts, spans = render_jinja_template(
                conversations=[messages],
                chat_template=self.source,
                add_generation_prompt=prompt,
                return_assistant_tokens_mask=marks,
                **{**self._arguments, **inputs},
            )
        except TemplateSyntaxError as error:
            raise UsageError(
                "bad_template",
                f"The chat template is not valid Jinja in its line {error.lineno}: {_cause(error)}.",
                "Correct it, or name another `chat_template`.",
            ) from None
        except _FAULTS as error:
            raise Unwritable(f"is refused by the chat template: {_cause(error)}") from None
        return texts[0], spans[0] if marks else []

    def mentions(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", self.source))

    @cached_property
    def wants_parts(self) -> bool:
        """A processor's template may write nothing of a message whose content is plain text."""

        def writes(ask: Any, say: Any) -> bool:
            text = self._trial([{"role": "user", "content": ask}, {"role": "assistant", "content": say}])
            return "zAsk" in text and "zSay" in text

        return not writes("zAsk", "zSay") and writes(as_parts("zAsk"), as_parts("zSay"))

    @cached_property
    def wants_content(self) -> bool:
        """Whether it fails on a call that has no content at all."""
        silent = {name: part for name, part in self._call({"key": "zValue"}).items() if name != "content"}
        as_text = silent | {"tool_calls": self._call('{"key": "zValue"}')["tool_calls"]}
        return not any(self._trial([self._said("user", "zAsk"), call]) for call in (silent, as_text))

    @cached_property
    def object_arguments(self) -> str:
        """What it makes of a call's arguments as an object: "written", "python" or "failed"."""
        return _fate(self._trial([self._said("user", "zAsk"), self._call({"key": "zValue"})]))

    @cached_property
    def object_results(self) -> str:
        """The same, for a tool's result."""
        result = self._result("") | {"content": {"key": "zValue"}}
        return _fate(self._trial([self._said("user", "zAsk"), self._fitting_call("zOther"), result]))

    @cached_property
    def writes_whole_calls(self) -> bool:
        """Whether it writes every field of a call, so that none may be added."""
        answer = self._fitting_call("zValue")
        answer["tool_calls"][0]["zField"] = "zWhole"
        return "zWhole" in self._trial([self._said("user", "zAsk"), answer])

    @cached_property
    def writes_tools(self) -> bool:
        return self._writes(_TOOLS)

    @cached_property
    def wants_wrapped_tools(self) -> bool:
        return self.writes_tools and not self._writes([_TOOL])

    @cached_property
    def header(self) -> str:
        """What it adds to have the model answer."""
        asked = [self._said("user", "zAsk")]
        prompt = self._trial(asked, prompt=True)
        return prompt[shared_units(prompt, self._trial(asked)) :]

    @cached_property
    def text_ending(self) -> Ending | None:
        """None if the made-up conversation does not show it."""
        return self._ending(self._said("assistant", "zValue"), self._said("user", "zNext"))

    @cached_property
    def call_ending(self) -> Ending | None:
        return self._ending(self._fitting_call("zValue"), self._result("zNext"))

    @cached_property
    def last_tags(self) -> set[str]:
        """Those that end a conversation's last answer, or a call.

        Where only the next turn ends an answer, a call's last tag is none: another call may follow it.
        """
        if self.text_ending and not self.text_ending.closers:
            return set()
        return {each.closers[-1] for each in (self.text_ending, self.call_ending) if each and each.closers}

    def _ending(self, answer: Turn, following: Turn) -> Ending | None:
        """Compare what follows an answer that is last with what follows one that is not."""
        asked = self._said("user", "zAsk")
        _, is_last, last = self._trial([asked, answer]).partition("zValue")
        going_on = self._trial([asked, answer, following, self._said("assistant", "zSay")])
        between, is_followed, _ = going_on.partition("zValue")[2].partition("zNext")
        if not is_last or not is_followed:
            return None
        after_a_question = self._trial([asked]).partition("zAsk")[2]
        of_the_user = tags_in(after_a_question)[:1]
        for tag in of_the_user:  # some end every conversation with a prompt to answer, or the like
            last = last.removesuffix(after_a_question.partition(tag)[2])
        shared = shared_units(last, between)
        found = [tag for tag in tags_in(last[:shared])[-1:] + of_the_user if tag in between]
        closers = [max(found, key=between.index)] if found else []
        if not any(tag in last for tag in closers):
            closers += tags_in(last)[-1:]  # the last answer has one of its own
        followers = [] if last[shared:].strip() else tags_in(between[shared:])
        return Ending(tuple(closers), next(iter(followers), None))

    def _writes(self, tools: list[Any]) -> bool:
        return "zTool" in self._trial([self._said("user", "zAsk")], tools, prompt=True)

    def _trial(self, messages: list[Turn], tools: list[Any] = _TOOLS, *, prompt: bool = False) -> str:
        """Empty if the template refuses. Some need tools, and some refuse them."""
        for inputs in ({"tools": tools}, {}):
            try:
                return self.render(messages, inputs, prompt=prompt)[0]
            except Unwritable:
                continue
        return ""

    def _said(self, role: str, text: str) -> Turn:
        return {"role": role, "content": as_parts(text) if self.wants_parts else text}

    def _result(self, text: str) -> Turn:
        return self._said("tool", text) | {"name": "zTool", "tool_call_id": _CALL_ID}

    def _call(self, arguments: Any) -> Turn:
        call = {"id": _CALL_ID, "type": "function", "function": {"name": "zTool", "arguments": arguments}}
        return self._said("assistant", "") | {"tool_calls": [call]}

    def _fitting_call(self, value: str) -> Turn:
        return self._call(f'{{"key": "{value}"}}' if self.object_arguments == "failed" else {"key": value})


def as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def tags_in(text: str) -> list[str]:
    return re.findall(_TAG, text)


def first_unit(text: str) -> str:
    return next((unit[0] for unit in _UNIT.finditer(text) if unit[0].strip()), "")


def shared_units(start: str, text: str, at: int = 0) -> int:
    """How much of `start` stands in `text` at that place, in whole tags and words."""
    if text.startswith(start, at):
        return len(start)
    return next(
        unit.start() for unit in _UNIT.finditer(start) if not text.startswith(unit[0], at + unit.start())
    )


def _fate(text: str) -> str:
    if "zValue" not in text:
        return "failed"
    return "python" if "{'key': 'zValue'}" in text else "written"


def _cause(error: Exception) -> str:
    return printable(" ".join(str(error).split()), 200).rstrip(".") or type(error).__name__
