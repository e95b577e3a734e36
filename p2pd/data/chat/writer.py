"""Writing a conversation with a tokenizer's templates, and saying what they leave out of it."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from p2pd.core.text import printable
from p2pd.data.chat.anchors import Anchors
from p2pd.data.chat.answers import AnswerFinder, Rendering
from p2pd.data.chat.messages import finished, message_for, tools_for
from p2pd.data.chat.plain import plain_template
from p2pd.data.chat.template import ChatTemplate, Span, Unwritable
from p2pd.data.examples import Broken, Turn, is_learnt

# What renders a conversation takes these itself.
_RESERVED = {
    "add_generation_prompt",
    "continue_final_message",
    "conversations",
    "messages",
    "return_assistant_tokens_mask",
}


class WrittenChat(NamedTuple):
    text: str
    answers: list[Span]
    notes: list[str]  # each completes "The chat template ..."


class ChatWriter:
    """Owns a tokenizer's templates. `stops` are the tokens at which the model ends its answer."""

    def __init__(self, tokenizer: Any, stops: tuple[str, ...], arguments: Mapping[str, Any]) -> None:
        self._sources = tokenizer.chat_template or plain_template(tokenizer)
        self._stops, self._arguments = stops, arguments
        self._special_tokens = tokenizer.special_tokens_map
        # Such a tokenizer spells out a special token that a message holds, where p2pd would take the token.
        special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._escaped = list(special) if getattr(tokenizer, "sanitize_control_tokens", False) else []
        self._known: dict[str, tuple[ChatTemplate, AnswerFinder]] = {}

    def write(self, chat: Mapping[str, Any]) -> WrittenChat:
        """Raises `Broken` if the template refuses it, or would lose something that it cannot do without."""
        inputs = {**self._arguments, **chat.get("chat_template_kwargs", {})}
        if reserved := inputs.keys() & _RESERVED:
            raise Broken(f"has `{min(reserved)}` among its template's arguments, which only p2pd may set")
        if self._escaped:
            said = json.dumps(chat, ensure_ascii=False)
            if token := next((token for token in self._escaped if token in said), None):
                raise Unwritable(
                    f"holds `{printable(token, 40)}`, which this tokenizer keeps for its template"
                )
        variant = json.dumps([inputs, "tools" in chat])
        inputs |= {name: chat[name] for name in ("tools", "documents") if name in chat}
        template, finder = self._template(inputs.pop("chat_template", None), "tools" in inputs)
        if "tools" in chat:
            inputs["tools"] = tools_for(template, chat["tools"])
        turns = chat["messages"]
        messages = [message_for(template, turn, number) for number, turn in enumerate(turns, 1)]

        def render(some: list[Turn], prompt: bool = False) -> str:
            return template.render(finished(template, some), inputs, prompt=prompt)[0]

        text, marks = template.render(finished(template, messages), inputs, marks=template.has_marks)
        anchors = Anchors(messages, text, render)
        notes = [*_losses(turns, text, anchors), *_ignored(template, inputs), *_as_python(template, messages)]
        if marks:
            spans = list(_owned(marks, turns, anchors))
        else:
            spans = list(finder.spans(Rendering(messages, text, anchors, render, variant)))
        spans = [(turn, (start, end)) for turn, (start, end) in spans if start < end]
        answers = [span for turn, span in spans if is_learnt(turns[turn])]
        if answers and spans[-1][1] == answers[-1]:
            return self._stopped(template, WrittenChat(text, answers, notes), turns[spans[-1][0]])
        return WrittenChat(text, answers, notes)

    def prompt(self, turns: list[Turn]) -> str:
        """The text after which the model is to answer. Raises `Broken` if the template refuses."""
        inputs = dict(self._arguments)
        template, _ = self._template(inputs.pop("chat_template", None), False)
        return template.render(finished(template, turns), inputs, prompt=True)[0]

    def closers(self) -> set[str]:
        """The tags with which its templates end a conversation's last answer, or a call."""
        names = self._sources if isinstance(self._sources, dict) else [None]
        return {tag for name in names for tag in self._template(name, False)[0].last_tags}

    def mentions(self, name: str) -> bool:
        return any(template.mentions(name) for template, _ in self._known.values())

    def _template(self, name: object, has_tools: bool) -> tuple[ChatTemplate, AnswerFinder]:
        """Chosen as `apply_chat_template` chooses."""
        named = self._sources if isinstance(self._sources, dict) else {"default": self._sources}
        if name is None:
            name = "tool_use" if has_tools and "tool_use" in named else "default"
        if not isinstance(name, str) or name not in named:
            shown, known = printable(str(name), 40), printable(", ".join(named), 200)
            raise Unwritable(f"needs the chat template `{shown}`, and the model has only: {known}")
        if name not in self._known:
            arguments = {key: value for key, value in self._arguments.items() if key != "chat_template"}
            template = ChatTemplate(named[name], self._special_tokens | arguments)
            self._known[name] = template, AnswerFinder(template, self._stops)
        return self._known[name]

    def _stopped(self, template: ChatTemplate, written: WrittenChat, last: Turn) -> WrittenChat:
        """See that the last answer teaches the model to stop."""
        text, answers, notes = written
        start, end = answers[-1]
        said = text[start:end].rstrip()
        if said.endswith(self._stops):
            return written
        ending = template.call_ending if "tool_calls" in last else template.text_ending
        if ending and ending.follower in self._stops and not text[end:].strip():
            # As in GLM, where the model ends its answer by opening the next turn.
            text = text[:end] + str(ending.follower)
            note = f"writes no stop token after the last answer, so `{ending.follower}` is added and learnt"
            return WrittenChat(text, [*answers[:-1], (start, len(text))], [*notes, note])
        if closer := next((tag for tag in sorted(template.last_tags) if said.endswith(tag)), None):
            note = f"ends an answer with `{closer}`, which is no stop token yet: an export lists it as one"
        else:
            note = "writes no stop token after an answer, so the model does not learn to stop"
        return WrittenChat(text, answers, [*notes, note])


def _losses(turns: list[Turn], text: str, anchors: Anchors) -> Iterator[str]:
    """Notes on what the text lacks. Without a question, a call or a result, it would teach nonsense."""
    last_asked = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    for slot in anchors.unwritten:
        turn, number = turns[slot.turn], slot.turn + 1
        role = turn["role"]
        if slot.part == "call":
            raise Unwritable(f"has a tool call in message {number}, which the chat template does not write")
        if slot.part == "reasoning":
            yield "leaves out the reasoning" + (" of earlier turns" if slot.turn < last_asked else "")
        elif role in ("system", "developer"):
            yield f"leaves out {role} messages"
        elif "tool_calls" in turn:
            yield "leaves out the text beside a tool call"
        else:
            raise Unwritable(
                f"has a `{role}` turn as message {number}, which the chat template does not write"
            )
    at = 0
    for _, end, slot in anchors.placed:
        # Reasoning that stands in the content has no anchor. All that this decides is a note.
        thought, closed, _ = turns[slot.turn]["content"].partition("</think>")
        is_answer = slot.part == "content" and is_learnt(turns[slot.turn])
        if closed and is_answer and thought.rpartition("<think>")[2].strip() not in text[at:end]:
            yield "leaves out the reasoning" + (" of earlier turns" if slot.turn < last_asked else "")
        at = end


def _ignored(template: ChatTemplate, inputs: Mapping[str, Any]) -> Iterator[str]:
    if template.wants_parts:
        yield "takes content only as a list of parts, so each text is given to it as one part"
    for name in inputs:
        if name == "tools" and not template.writes_tools:
            yield "leaves out the list of `tools`"
        elif name != "tools" and not template.mentions(name):
            yield f"makes no use of `{printable(name, 40)}`"


def _as_python(template: ChatTemplate, messages: list[Turn]) -> Iterator[str]:
    calls = (call.get("function", call) for message in messages for call in message.get("tool_calls", ()))
    if any(isinstance(call["arguments"], dict) for call in calls) and template.object_arguments == "python":
        yield "writes arguments that are an object as Python does, which is no JSON: give them as JSON text"


def _owned(marks: list[Span], turns: list[Turn], anchors: Anchors) -> Iterator[tuple[int, Span]]:
    """Each marked span with the assistant's turn that it belongs to, for the sake of that turn's weight."""
    answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    if len(marks) == len(answers):
        yield from zip(answers, marks, strict=True)
        return
    ends = [anchor.end for anchor in anchors.placed]
    for span in marks:
        following = bisect_right(ends, span[0])
        turn = anchors.placed[following].slot.turn if following < len(ends) else len(turns)
        yield answers[max(0, bisect_right(answers, turn) - 1)], span
