"""Every chat template that TRL ships, read from its package, against transformers' own rendering."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from jinja2 import TemplateError

from p2pd.core.errors import UsageError
from tests.data.chats import TOOLS, assistant, call, report, result, runs, tokenizer_with, user, write_lines

TEMPLATES = sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
RECORDS = {
    "plain": {"messages": [user("ask1"), assistant("say1")]},
    "multi-turn": {
        "messages": [
            {"role": "system", "content": "ask0"},
            user("ask1"),
            assistant("say1"),
            user("ask2"),
            assistant("say2"),
        ]
    },
    "tool": {
        "messages": [
            user("ask1"),
            assistant("", tool_calls=[call("say1")]),
            result("ask2"),
            assistant("say2"),
        ],
        "tools": TOOLS,
    },
    "reasoning": {
        "messages": [
            user("ask1"),
            assistant("say1", reasoning_content="why1"),
            user("ask2"),
            assistant("say2", reasoning_content="why2"),
        ]
    },
}
# As each family's own documentation has them. The tokenizer here knows only its own end token.
STOPS = (
    "<|end|>",
    "</s>",
    "<turn|>",
    "<|tool_response>",
    "<end_of_turn>",
    "<end_of_utterance>",
    *(f"<|{name}|>" for name in ("im_end", "eot_id", "eot", "return", "call", "END_OF_TURN_TOKEN")),
    "<|content_model_end_sampling|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
HEADER = re.compile(r"assistant|chatbot|<\|?user|user\n|turn>model|INST\]|<\|message_model", re.IGNORECASE)
# Some write reasoning, text and calls as several messages, and the model writes the headers between those.
WITHIN_AN_ANSWER = re.compile(r"why\d.*(?=say)|<\|end_message\|><\|message_model\|>", re.DOTALL)


def by_transformers(tokenizer, record, *, as_parts=False):
    """None if it fails."""
    messages = record["messages"]
    if as_parts:
        messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    has_marks = bool(re.search(r"{%-?\s*generation", tokenizer.chat_template))
    try:
        return tokenizer.apply_chat_template(
            messages, record.get("tools"), return_assistant_tokens_mask=has_marks
        )
    except (TemplateError, TypeError):
        return None


def with_text_arguments(record):
    first, called, *rest = record["messages"]
    called = called | {"tool_calls": [call("", arguments='{"port": "say1"}')]}
    return record | {"messages": [first, called, *rest]}


def outcome(tokenizer, kind, folder):
    """Asserts that the record is right, or rightly refused."""
    record = RECORDS[kind]
    stock = by_transformers(tokenizer, record)
    try:
        found = report(write_lines(folder / "a.jsonl", record), tokenizer, length=1 << 16)
    except UsageError as error:
        assert "a.jsonl, line 1" in error.message
        texts = re.findall(r"(?:ask|say)\d", str(record))
        assert stock is None or not all(text in tokenizer.decode(stock["input_ids"]) for text in texts)
        return "refused"
    warnings = " ".join(found["warnings"])
    if "list of parts" in warnings:
        stock = by_transformers(tokenizer, record, as_parts=True)
    elif stock is None and kind == "tool":
        stock = by_transformers(tokenizer, with_text_arguments(record))
    (tokens,) = found["rendered"]
    assert found["token_ids"] == [stock["input_ids"]]
    if "assistant_masks" in stock:
        assert [token["counts"] for token in tokens] == [bool(mark) for mark in stock["assistant_masks"]]
        return "marked"

    answers = [text for counts, text in runs(tokens) if counts]
    context = "".join(text for counts, text in runs(tokens) if not counts)
    assert [re.findall(r"say\d", answer) for answer in answers] == [
        [say] for say in re.findall(r"say\d", str(record))
    ]
    assert not re.search(r"(say|why)\d", context)
    assert ("leaves out the reasoning." in warnings) == (kind == "reasoning" and "why2" not in answers[-1])
    for answer in answers:
        assert "ask" not in answer and not HEADER.search(WITHIN_AN_ANSWER.sub("", answer))
        assert answer.endswith(STOPS) or "does not learn to stop" in warnings
    return "found" if answers[-1].endswith(STOPS) else "no stop token"


@pytest.mark.slow
@pytest.mark.parametrize("file", TEMPLATES, ids=lambda file: file.stem)
def test_tokens_equal_transformers_and_only_answers_count(file, tmp_path):
    tokenizer = tokenizer_with(file.read_text("utf-8"), bos_token="<s>")
    outcomes = {kind: outcome(tokenizer, kind, tmp_path) for kind in RECORDS}
    assert "refused" not in (outcomes["plain"], outcomes["reasoning"])
    assert "no stop token" not in outcomes.values() or file.stem.startswith("glm")
