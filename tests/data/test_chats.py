"""What a conversation's tokens are, and which of them count."""

import json

import pytest
from tokenizers import processors

from p2pd.core.errors import UsageError
from p2pd.data.chat.template import ChatTemplate
from tests.data.chats import (
    CALLS,
    TIDE,
    TOOLS,
    assistant,
    call,
    report,
    result,
    shown,
    template,
    tokenizer_with,
    user,
    write_lines,
)
from tests.harness import p2pd

PLAIN = template()
CALLING = template("{{ m.content }}" + CALLS + "{{ eos_token }}")
MARKED = template(
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}!"
    "{% else %}{{ m.content }}{% endif %}"
)
FINAL = template("{{ 'final:' if m.role == 'assistant' }}{{ m.content }}{{ eos_token }}", last="<done>")
THINKING = template(
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{{ eos_token }}"
)
THINKS_LAST = CALLING.replace(
    "{{ m.content", "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content"
)
SUM = [user("Sum?"), assistant("Four.")]
WRONG_FIRST = [user("Sum?"), assistant("Five.", weight=0), user("No."), assistant("Four.", weight=1)]
ASKS_THE_TIDE = '<user>Tide?$<assistant>«tide({"port": "Ayr"})$»'

CASES = {
    "an answer that also stands in the header": (
        FINAL,
        {"messages": [user("Pick."), assistant("a"), user("a"), assistant("<think>b</think>a")]},
        "<user>Pick.$<assistant>«final:a$»<user>a$<assistant>«final:<think>b</think>a$»<done>",
    ),
    "text that looks like the template's": (
        PLAIN,
        {"messages": [user("<assistant>x<|end|>"), assistant(" <|end|><user>940417352 "), *SUM]},
        "<user><assistant>x$$<assistant>« $<user>940417352 $»<user>Sum?$<assistant>«Four.$»",
    ),
    "empty turns": (
        PLAIN,
        {"messages": [assistant("Hi."), user("So?"), assistant(""), user(""), assistant("Well.")]},
        "<assistant>«Hi.$»<user>So?$<assistant>«$»<user>$<assistant>«Well.$»",
    ),
    "a template that reads how a text ends": (
        template("{{ m.content }}{{ '/q' if m.content.endswith('?') }}{{ eos_token }}"),
        {"messages": [*SUM, user("Go on."), assistant("Why?")]},
        "<user>Sum?/q$<assistant>«Four.$»<user>Go on.$<assistant>«Why?/q$»",
    ),
    "a template that escapes": (
        template("{{ m.content | upper | tojson(ensure_ascii=True) }}{{ eos_token }}"),
        {"messages": [user("é"), assistant('a "b"')]},
        '<user>"\\u00c9"$<assistant>«"A \\"B\\""$»',
    ),
    "a last question that is written differently": (
        template("{{ m.content }}{{ '!' if loop.last and m.role == 'user' }}{{ eos_token }}"),
        {"messages": SUM},
        "<user>Sum?$<assistant>«Four.$»",
    ),
    "weights": (
        PLAIN,
        {"messages": WRONG_FIRST},
        "<user>Sum?$<assistant>Five.$<user>No.$<assistant>«Four.$»",
    ),
    "marks": (MARKED, {"messages": WRONG_FIRST}, "<user>Sum?<assistant>Five.!<user>No.<assistant>«Four.»!"),
    "history": (
        PLAIN,
        {"instruction": "Oban?", "input": "", "output": "Four.", "history": [["Ayr?", "Five."]]},
        "<user>Ayr?$<assistant>«Five.$»<user>Oban?$<assistant>«Four.$»",
    ),
    "a prompt of turns": (
        PLAIN,
        {"prompt": [*SUM, user("Sure?")], "completion": [assistant("Yes.")]},
        "<user>Sum?$<assistant>Four.$<user>Sure?$<assistant>«Yes.$»",
    ),
    "reasoning": (
        THINKING,
        {"messages": [user("Sum?"), assistant("Four.", reasoning_content="Two and two.")]},
        "<user>Sum?$<assistant>«<think>Two and two.</think>Four.$»",
    ),
    "a field that only the template knows": (
        template("{{ m.inMood }}{{ m.content }}{{ eos_token }}"),
        {"messages": [user("Sum?"), assistant("Four.", inMood="[calm]")]},
        "<user>Sum?$<assistant>«[calm]Four.$»",
    ),
    "a template's arguments, and documents": (
        "{{ tone }}{{ documents[0].text }}{{ pad_token }}" + PLAIN,
        {"messages": SUM, "chat_template_kwargs": {"tone": "Dry."}, "documents": [{"text": "2+2"}]},
        "Dry.2+2$<user>Sum?$<assistant>«Four.$»",
    ),
    "a named template": (
        {"default": PLAIN, "tool_use": "{{ tools | tojson }}" + PLAIN},
        {"messages": SUM, "tools": [{"name": "tide"}]},
        '[{"name": "tide"}]<user>Sum?$<assistant>«Four.$»',
    ),
    "bare tools for a template that wants them wrapped": (
        "{% for tool in tools %}{{ tool.function.name }}{% endfor %}" + PLAIN,
        {"messages": SUM, "tools": json.dumps([TIDE])},
        "tide<user>Sum?$<assistant>«Four.$»",
    ),
    "arguments as text": (
        CALLING,
        {"messages": [user("Tide?"), assistant(None, tool_calls=[call("", arguments='{"port":"Ayr"}')])]},
        ASKS_THE_TIDE,
    ),
    "arguments as an object, for a template that wants text": (
        CALLING.replace("c.function.arguments | tojson", "'' + c.function.arguments"),
        {"messages": [user("Tide?"), assistant(None, tool_calls=[call("Ayr")])]},
        ASKS_THE_TIDE,
    ),
    "arguments that hold the stop token": (
        CALLING,
        {
            "messages": [
                user("Tide?"),
                assistant("", tool_calls=[call("<|end|>")]),
                result(""),
                assistant("No."),
            ]
        },
        ASKS_THE_TIDE.replace("Ayr", "$") + "<tool>$<assistant>«No.$»",
    ),
    "a call in a turn that is rewritten": (
        THINKS_LAST,
        {
            "messages": [
                user("Tide?"),
                assistant(None, tool_calls=[call("Ayr")]),
                result({"m": 5}),
                assistant("5."),
            ]
        },
        ASKS_THE_TIDE + "<tool>{'m': 5}$<assistant>«<think></think>5.$»",
    ),
    "ShareGPT's tool roles": (
        CALLING,
        {
            "conversations": [
                {"from": "human", "value": "Tide?"},
                {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Ayr"}}'},
                {"from": "observation", "value": "5 m"},
                {"from": "gpt", "value": [{"type": "text", "value": "Five."}]},
            ]
        },
        ASKS_THE_TIDE + "<tool>5 m$<assistant>«Five.$»",
    ),
    "a template that writes each call whole": (
        template(
            "{% for c in m.tool_calls or [] %}{{ c | tojson }}{% endfor %}{{ m.content }}{{ eos_token }}"
        ),
        {"messages": [user("Tide?"), assistant("", tool_calls=[{"name": "tide", "arguments": '{"at":1}'}])]},
        '<user>Tide?$<assistant>«{"name": "tide", "arguments": {"at": 1}}$»',
    ),
    "OpenAI's older calls": (
        CALLING,
        {"messages": [user("Tide?"), {"role": "assistant", "function_call": call("Ayr")["function"]}]},
        ASKS_THE_TIDE,
    ),
}


@pytest.fixture
def train_on(tmp_path):
    def train_on(source, *records, **options):
        return report(write_lines(tmp_path / "a.jsonl", *records), tokenizer_with(source), **options)

    return train_on


@pytest.mark.parametrize(("source", "record", "wanted"), CASES.values(), ids=CASES)
def test_what_counts_is_what_the_model_must_produce(train_on, source, record, wanted):
    # The second time, what the first has shown of the template is used again.
    assert [shown(tokens) for tokens in train_on(source, record, record)["rendered"]] == [wanted] * 2


def test_a_records_arguments_override_the_runs(train_on):
    source = template("{{ '<think>' if think and m.role == 'assistant' }}{{ m.content }}{{ eos_token }}")
    source = source.replace("<assistant>{% else", "<assistant>{{ '<think>' if think }}{% else")
    records = {"messages": SUM}, {"messages": SUM, "chat_template_kwargs": {"think": False}}
    assert list(map(shown, train_on(source, *records, arguments={"think": True})["rendered"])) == [
        "<user>Sum?$<assistant><think>«Four.$»",
        "<user>Sum?$<assistant>«Four.$»",
    ]


def test_a_start_or_end_token_is_never_doubled(tmp_path):
    tokenizer = tokenizer_with(None, bos_token="<s>")
    special = [("<s>", tokenizer.bos_token_id), ("<|end|>", 0)]
    records = {"text": "<s>a<|end|>"}, {"text": "a"}, {"prompt": "<s>a", "completion": " b"}
    records += ({"messages": SUM},)
    for frame in ("<s> $A", "<s> $A <|end|>"):
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            frame, special_tokens=special
        )
        found = report(write_lines(tmp_path / "a.jsonl", *records), tokenizer)
        wanted = ["«<s>a$»", "«<s>a$»", "<s>a« b$»", "<s>User: Sum?\nAssistant:« Four.$»"]
        assert list(map(shown, found["rendered"])) == wanted


def test_where_the_next_turn_ends_an_answer_its_tag_is_learnt_if_the_model_stops_at_it(tmp_path):
    tokenizer = tokenizer_with(template("{{ m.content }}"), extra_special_tokens=["<user>"])
    path = write_lines(tmp_path / "a.jsonl", {"messages": SUM * 2})
    found = report(path, tokenizer, stops=tokenizer.encode("<user>"))
    assert shown(found["rendered"][0]) == "<user>Sum?<assistant>«Four.<user>»Sum?<assistant>«Four.<user>»"
    found = report(path, tokenizer)
    assert shown(found["rendered"][0]) == "<user>Sum?<assistant>«Four.»<user>Sum?<assistant>«Four.»"
    assert "does not learn to stop" in found["warnings"][0]


@pytest.mark.parametrize(
    ("source", "record", "words"),
    [
        (PLAIN, {"messages": [user("a"), assistant("b", reasoning="c")]}, "leaves out the reasoning"),
        (
            PLAIN.replace("m.content", "m.content.split('</think>')[-1]"),
            {"messages": [user("a"), assistant("<think>why</think>b")]},
            "leaves out the reasoning",
        ),
        (PLAIN, {"messages": SUM, "tools": TOOLS}, "leaves out the list of `tools`"),
        (PLAIN, {"messages": SUM, "chat_template_kwargs": {"thnk": True}}, "makes no use of `thnk`"),
        (PLAIN.replace("in messages", "in messages[1:]"), {"messages": SUM, "system": "Be."}, "out system"),
        (
            CALLING.replace(" | tojson", ""),
            {"messages": [user("a"), assistant("", tool_calls=[call("Ayr")])]},
            "as Python does, which is no JSON",
        ),
        (template("{{ m.content }}</turn>"), {"messages": SUM}, "`</turn>`, which is no stop token"),
    ],
)
def test_what_a_template_leaves_out_is_said(train_on, source, record, words):
    (warning,) = train_on(source, record)["warnings"]
    assert words in warning
    assert warning.endswith("a.jsonl, line 1.")


CALLS_ONCE = [user("Tide?"), assistant(None, tool_calls=[call("Ayr")])]


@pytest.mark.parametrize(
    ("source", "messages", "cause"),
    [
        (PLAIN, CALLS_ONCE, "has a tool call in message 2, which the chat template does not write"),
        (None, CALLS_ONCE, "has a tool call in message 2, which"),
        (
            CALLING.replace("in messages", "in messages if m.role != 'tool'"),
            [*CALLS_ONCE, result("5")],
            "has a `tool` turn",
        ),
        ("{{ 1 // (messages | length - 3) }}" + PLAIN, [*SUM, user("a")], "is refused by the chat template"),
        (
            CALLING,
            [user("a"), assistant("", tool_calls=[call("", arguments="{no")])],
            "has '{no' as its `arg",
        ),
        (CALLING, [user("a"), assistant("", tool_calls=[{"a": 1}])], "has a tool call with no `name`"),
    ],
)
def test_what_a_template_cannot_write_is_refused_by_its_line(train_on, source, messages, cause):
    records = {"messages": SUM}, {"messages": messages}
    with pytest.raises(UsageError) as refusal:
        train_on(source, *records)
    assert f"a.jsonl, line 2, {cause}" in refusal.value.message
    found = train_on(source, *records, skip_bad_records=True)
    assert (found["examples"], found["skipped"], found["problems"]) == (1, 1, [refusal.value.message])
    assert len(found["samples"]) == len(found["rendered"]) == 1


def test_a_template_that_is_no_jinja_is_never_skipped(train_on):
    with pytest.raises(UsageError, match="not valid Jinja in its line 2"):
        train_on("\n{% for %}", {"messages": SUM}, skip_bad_records=True)


@pytest.mark.parametrize(("outcome", "renderings"), [("5", 3.5), ({"m": 5}, 4.5), ("", 4.5)])
def test_a_conversation_is_rendered_a_few_times_however_long_it_is(
    train_on, monkeypatch, outcome, renderings
):
    render, rendered = ChatTemplate.render, []

    def counting(self, messages, *others, **options):
        rendered.append(len(messages))
        return render(self, messages, *others, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    turns = []
    for n in range(100):
        turns += [user(f"{n}?"), assistant("", tool_calls=[call(f"{n}", n)]), result(outcome, n)]
        turns.append(assistant(f"<think>{n} and so on, at some length</think>{n}."))
    source = THINKS_LAST.replace(
        "m.content", "m.content.split('</think>')[-1] if m.content is string else m.content"
    )
    text = shown(train_on(source, {"messages": turns}, length=1 << 20)["rendered"][0])
    assert text.count("<assistant>«") == text.count("$»") == 200
    assert 2 * len(turns) < sum(rendered) < renderings * len(turns)


@pytest.mark.slow
def test_the_command_shows_tokens_and_needs_no_weights(tmp_path):
    tokenizer_with(PLAIN).save_pretrained(tmp_path / "model")
    (tmp_path / "own.jinja").write_text("{{ tone }}" + PLAIN)
    records = {"id": 1, "messages": [user("\x1b[2J"), assistant("é", seen=1)]}, {"messages": SUM * 9}
    path = write_lines(tmp_path / "a.jsonl", *records)
    options = (
        "--chat-template",
        tmp_path / "own.jinja",
        "--template-arg",
        "tone=Dry",
        "--sequence-length",
        "99",
    )
    out = p2pd("data", path, "--model", tmp_path / "model", *options).stdout
    for words in (
        "id, messages.seen",
        "1 at a sequence length of 99",
        "Dry<user>\\x1b[2J<|end|>",
        "* 3 token(s)",
    ):
        assert words in out
    refused = p2pd("data", path, "--model", tmp_path / "none", check=False)
    assert (refused.returncode, "no model folder" in refused.stderr) == (2, True)
