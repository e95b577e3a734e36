"""The span of each answer, for a template that does not mark them.

An answer starts where the template's prompt to answer ends, and runs through its stop token. Both lie in
what the template itself writes between two anchors. That is the same from turn to turn, so one rendering
of the turns before an answer serves for all that follow the same text.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from p2pd.data.chat.anchors import Anchor, Anchors
from p2pd.data.chat.template import ChatTemplate, Span, Unwritable, first_unit, shared_units
from p2pd.data.examples import Turn

_OPENINGS_KEPT = 1024
_LONGEST_KEPT = 4096


@dataclass(frozen=True)
class Rendering:
    """One conversation, as its template wrote it."""

    messages: list[Turn]
    text: str
    anchors: Anchors
    render: Callable[[list[Turn], bool], str]  # other messages, perhaps with the prompt to answer
    variant: str  # differs whenever the template's arguments do


class _Stretch(NamedTuple):
    """An assistant's own anchors, between those of other messages."""

    turn: int
    before: Anchor | None
    own: list[Anchor]
    limit: int


class AnswerFinder:
    """Owns what one template has shown of how it opens an answer."""

    def __init__(self, template: ChatTemplate, stops: tuple[str, ...]) -> None:
        self._template, self._stops = template, stops
        self._openings: dict[tuple[str, str], tuple[int, str]] = {}

    def spans(self, rendering: Rendering) -> Iterator[tuple[int, Span]]:
        """Each with its turn. A template may write a turn in two parts, around the results of its calls."""
        for stretch in _stretches(rendering):
            start = self._start(rendering, stretch)
            yield stretch.turn, (start, max(start, self._end(rendering, stretch, start)))

    def _start(self, rendering: Rendering, stretch: _Stretch) -> int:
        text, (turn, before, own, limit) = rendering.text, stretch
        at = before.end if before else 0
        if before and before.slot.turn > turn:
            return max(at, own[0].start)
        between = text[at : max(at, own[0].start) if own else limit]
        key = (rendering.variant, between)
        written = text[at : own[0].end if own else limit]
        recurs = before and before.slot.turn == turn - 1 and own and 0 < len(between) <= _LONGEST_KEPT
        if not recurs:
            opening = _nearby_opening(rendering, stretch, written) or self._opening(
                rendering, stretch, written
            )
        elif key in self._openings:
            opening = self._openings[key]
        else:
            if len(self._openings) >= _OPENINGS_KEPT:
                self._openings.clear()
            opening = self._openings[key] = self._opening(rendering, stretch, written)
        skipped, header = opening
        # A prompt may go on into the answer, as with `<think>`, which this one may then lack.
        start = at + skipped + shared_units(header, text, at + skipped)
        # After a tool's result, a template may write a header that its prompt leaves out.
        usual = self._template.header
        if own and first_unit(usual) not in text[at:start]:
            start += shared_units(usual, text[start : own[0].start])
        return start

    def _opening(self, rendering: Rendering, stretch: _Stretch, written: str) -> tuple[int, str]:
        """How far into `written` the prompt to answer stands, and that prompt."""
        prompt = _after(rendering, stretch.before, range(stretch.turn), prompt=True)
        if prompt is not None and written.startswith(prompt):
            return 0, prompt
        header = self._template.header
        if prompt is not None:
            closing = shared_units(prompt, _after(rendering, stretch.before, range(stretch.turn)) or "")
            header = prompt[closing:] or header
            if written.startswith(prompt[:closing] + first_unit(header)):
                return closing, header
        # The turn before it is written differently once it is not the last, or there is none.
        header = header.lstrip()
        if stretch.own:
            written = written[: len(written) - (stretch.own[0].end - stretch.own[0].start)]
        places = [found.start() for found in re.finditer(re.escape(first_unit(header)), written)]
        if header and places:
            places = places[::-1] if stretch.own else places  # of equal ones, the nearest to its words
            return max(places, key=lambda place: shared_units(header, written, place)), header
        if stretch.own and stretch.own[0].slot.part != "call":
            return len(written), ""
        if prompt is None:
            raise Unwritable(
                f"has an answer whose start the chat template hides, in message {stretch.turn + 1}"
            )
        return shared_units(prompt, written), ""

    def _end(self, rendering: Rendering, stretch: _Stretch, start: int) -> int:
        text, (turn, _, own, limit) = rendering.text, stretch
        message, last = rendering.messages[turn], own[-1] if own else None
        at = max(start, last.end) if last else start
        calls = message.get("tool_calls") if not last or last.slot.part == "call" else None
        ending = self._template.call_ending if calls else self._template.text_ending
        # The rest of the turn has no anchor, and may itself hold what looks like its end.
        rest = (
            json.dumps(calls[-1], ensure_ascii=False) if calls else "" if last else message.get("content", "")
        )
        tags = (*self._stops, *(ending.closers if ending else ()))
        if "tool_calls" in message and not calls and self._template.call_ending:
            tags += self._template.call_ending.closers  # its text stands after its calls
        if ends := [end for tag in tags if (end := _past(text, tag, rest.count(tag), at, limit))]:
            return self._through_a_stop(text, min(ends), limit)
        if ending and last and not calls:
            return at
        as_last = _after(rendering, last or stretch.before, range(turn + 1)) or ""
        origin = last or stretch.before
        at = origin.end if origin else 0
        return at + len(as_last[: shared_units(as_last, text, at)].rstrip())

    def _through_a_stop(self, text: str, end: int, limit: int) -> int:
        """The tag that closes a turn may be followed by the token that the model stops at."""
        rest = text[end:limit].lstrip()
        stop = next((stop for stop in self._stops if rest.startswith(stop)), None)
        if stop is None or text.endswith(self._stops, 0, end):
            return end
        return limit - len(rest) + len(stop)


def _stretches(rendering: Rendering) -> Iterator[_Stretch]:
    text, placed = rendering.text, rendering.anchors.placed
    groups = [(turn, list(own)) for turn, own in groupby(placed, lambda anchor: anchor.slot.turn)]
    turns = [turn for turn, _ in groups]
    anchored = set(turns)
    places = [(turn, index, own) for index, (turn, own) in enumerate(groups)]
    places += [
        (turn, bisect_left(turns, turn), [])
        for turn in range(len(rendering.messages))
        if turn not in anchored
    ]
    for turn, index, own in sorted(places, key=lambda place: (place[1], place[0])):
        if rendering.messages[turn]["role"] != "assistant":
            continue
        before = groups[index - 1][1][-1] if index else None
        following = index + 1 if own else index
        limit = groups[following][1][0].start if following < len(groups) else len(text)
        yield _Stretch(turn, before, own, limit)


def _nearby_opening(rendering: Rendering, stretch: _Stretch, written: str) -> tuple[int, str] | None:
    """From the last question and the turns since the anchor alone, if the text bears that out.

    So a long conversation is not rendered anew for each answer that follows a turn with no anchor.
    """
    if stretch.before is None:
        return None
    messages, first = rendering.anchors.numbered, stretch.before.slot.turn
    asked = next((turn for turn in range(first, -1, -1) if messages[turn]["role"] == "user"), first)
    system = [0] if messages[0]["role"] == "system" else []
    turns = sorted({*system, asked, *range(first, stretch.turn)})
    prompt = _after(rendering, stretch.before, turns, prompt=True)
    return (0, prompt) if prompt and written.startswith(prompt) else None


def _after(
    rendering: Rendering, anchor: Anchor | None, turns: Sequence[int], *, prompt: bool = False
) -> str | None:
    """What the template writes after an anchor, if the conversation has only those turns."""
    messages = [rendering.anchors.numbered[turn] for turn in turns]
    try:
        return rendering.anchors.after(anchor, rendering.render(messages, prompt)) if messages else None
    except Unwritable:
        return None


def _past(text: str, tag: str, skipped: int, at: int, limit: int) -> int | None:
    """The end of a tag, after so many of it."""
    for _ in range(skipped + 1):
        if (found := text.find(tag, at, limit)) < 0:
            return None
        at = found + len(tag)
    return at
