"""Preference records, labels, padding nulls, unused fields, and records that are too odd to hold."""

import gzip
import json
import tracemalloc

import pyarrow
import pytest
from pyarrow import parquet

from p2pd.core.errors import UsageError
from p2pd.data import formats, tables
from tests.data.chats import (
    TOOLS,
    assistant,
    call,
    report,
    shown,
    template,
    tokenizer_with,
    user,
    write_lines,
)

ASKED = [user("Hi"), assistant("Hello"), user("Sum?")]
GOOD, BAD = assistant("Four."), assistant("Five.")
SHARE_GPT = [{"from": {"user": "human"}.get(turn["role"], "gpt"), "value": turn["content"]} for turn in ASKED]
AS_CHAT = "<user>Hi$<assistant>Hello$<user>Sum?$<assistant>«Four.$»"


@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        ({"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]}, AS_CHAT),
        ({"messages": ASKED, "chosen": "Four.", "rejected": "Five."}, AS_CHAT),
        ({"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]}, AS_CHAT),
        ({"prompt": "Sum?", "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD], "messages": []}, AS_CHAT),
        ({"Prompt": json.dumps(ASKED), "Chosen": json.dumps([GOOD]), "Rejected": json.dumps([BAD])}, AS_CHAT),
        ({"conversations": SHARE_GPT, "chosen": {"from": "gpt", "value": "Four."}, "rejected": BAD}, AS_CHAT),
        ({"input": {"messages": ASKED}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, AS_CHAT),
        (
            {"instruction": "Sum?", "history": [["Hi", "Hello"]], "chosen": "Four.", "rejected": "Five."},
            AS_CHAT,
        ),
        (
            {"system": "Be.", "question": "Sum?", "chosen": "Four.", "rejected": "Five."},
            "<system>Be.$<user>Sum?$<assistant>«Four.$»",
        ),
        ({"prompt": ASKED, "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]}, AS_CHAT),
        ({"prompt": ASKED[:2], "chosen": [ASKED[2], GOOD], "rejected": [ASKED[2], BAD]}, AS_CHAT),
        ({"prompt": "Sum:", "chosen": " Four.", "rejected": " Five."}, "Sum:« Four.$»"),
        ({"chosen": "Sum: Four.", "rejected": "Sum: Five."}, "Sum:« Four.$»"),
    ],
)
def test_ways_to_write_a_pair(tmp_path, record, wanted):
    found = report(write_lines(tmp_path / "a.jsonl", record), tokenizer_with(template()))
    assert (found["pairs"], shown(found["rendered"][0])) == (1, wanted)
    assert shown(found["rendered_rejected"][0]) == wanted.replace("Four", "Five")
    again = report(write_lines(tmp_path / "b.jsonl", *found["samples"]))
    assert again["digest"] == found["digest"]


def test_a_pair_that_prefers_nothing_is_counted(tmp_path):
    pairs = [("a", "b"), ("a", "a"), ("", "b"), ("aaaaab", "aaaaac")]
    path = write_lines(tmp_path / "a.jsonl", *({"prompt": "q", "chosen": a, "rejected": b} for a, b in pairs))
    found = report(path, tokenizer_with(None), length=5)
    assert (found["pairs"], found["empty"], found["cut_off"], found["work"]) == (2, 2, 1, 4)


@pytest.mark.parametrize(("yes", "no"), [(True, False), ("TRUE", "False"), (1, 0), ("1", "0")])
@pytest.mark.parametrize(
    "record",
    [
        lambda text: {"prompt": "q", "completion": text},
        lambda text: {"messages": [user("q"), assistant(text)]},
    ],
)
def test_an_answer_that_is_labelled_false_is_never_learnt(tmp_path, record, yes, no):
    found = report(
        write_lines(tmp_path / "a.jsonl", record("bad") | {"label": no}, record("good") | {"label": yes})
    )
    assert (found["samples"], found["labelled_false"], found["unused_fields"]) == ([record("good")], 1, [])
    with pytest.raises(UsageError, match="labelled false"):
        report(write_lines(tmp_path / "a.jsonl", record("bad") | {"label": no}))


def test_a_label_that_is_no_verdict_is_an_unused_field(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer,label,ok\nq,a,0,1\nq,b,1,0\nq,c,2,1\n")
    found = report(tmp_path / "a.csv")
    assert (found["examples"], found["unused_fields"]) == (3, ["label", "ok"])
    assert report(tmp_path / "a.csv", data_fields={"label": "ok"})["labelled_false"] == 1
    found = report(write_lines(tmp_path / "a.jsonl", {"text": "Dull.", "label": 0}))
    assert (found["examples"], found["fields"], found["unused_fields"]) == (1, [{"text": "text"}], ["label"])


def test_a_text_that_is_labelled_false_is_learnt_only_if_its_field_is_named(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", {"text": "a", "label": False}, {"text": "b", "label": True})
    assert (report(path)["samples"], report(path)["labelled_false"]) == ([{"text": "b"}], 1)
    found = report(path, data_fields={"text": "text"})
    assert (found["examples"], found["unused_fields"]) == (2, ["label"])


def test_what_is_not_learnt_is_listed_and_changes_no_digest(tmp_path):
    bare = report(write_lines(tmp_path / "a.jsonl", {"messages": [user("a"), assistant("b")]}))
    turns = [user("a") | {"id": 2**70}, assistant("b", weight=1, reasoning_content="", tool_calls=None)]
    found = report(write_lines(tmp_path / "b.jsonl", {"messages": turns, "source": "x", "documents": "none"}))
    assert found["digest"] == bare["digest"]
    assert found["unused_fields"] == ["source", "documents", "messages.id", "messages.reasoning_content"]


def test_a_weight_that_is_not_honoured_is_listed(tmp_path):
    turns = [user("a") | {"weight": 0, "train": True}, assistant("b", loss=0.7)]
    found = report(write_lines(tmp_path / "a.jsonl", {"messages": turns}))
    assert found["unused_fields"] == ["messages.train", "messages.loss"]
    assert found["samples"] == [{"messages": [user("a"), assistant("b")]}]


def test_nulls_that_a_columnar_file_padded_in_are_not_data(tmp_path):
    other = {
        "type": "function",
        "function": {"name": "wind", "parameters": {"properties": {"day": {"type": "x"}}}},
    }
    records = [
        {"messages": [user("a"), assistant("", tool_calls=[call("Ayr")])], "tools": TOOLS},
        {
            "messages": [user("a"), assistant("", tool_calls=[call("", arguments={"day": 3})])],
            "tools": [other],
        },
        {"messages": [user("a"), assistant("b", reasoning_content="c", weight=0), user("d"), assistant("e")]},
        {"text": "f"},
        {"messages": [user("a")], "chosen": "b", "rejected": "c"},
    ]
    names = dict.fromkeys(name for record in records for name in record)
    table = pyarrow.Table.from_pylist([names | record for record in records])
    parquet.write_table(table, tmp_path / "a.parquet")
    wanted = report(write_lines(tmp_path / "clean.jsonl", *records))["samples"]
    assert report(tmp_path / "a.parquet")["samples"] == wanted
    assert report(write_lines(tmp_path / "saved.jsonl", *table.to_pylist()))["samples"] == wanted
    uncalled = [{"messages": [user("a"), assistant("b")], "tools": tools} for tools in (TOOLS, [other])]
    saved = write_lines(tmp_path / "saved.jsonl", *pyarrow.Table.from_pylist(uncalled).to_pylist())
    assert report(saved)["samples"] == uncalled
    by_pandas = {"messages": [user("a"), assistant("b")], "tools": float("nan")}
    assert report(write_lines(tmp_path / "a.jsonl", by_pandas))["samples"][0].keys() == {"messages"}
    meant = {"messages": [user("a"), assistant("", tool_calls=[call("", arguments={"port": None})])]}
    assert report(write_lines(tmp_path / "a.jsonl", meant))["samples"] == [meant]


CALL = '{"messages": [{"role": "assistant", "tool_calls": [{"a": %s}]}]}'


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (CALL % 2**64, "number of more than 64 bits"),
        (CALL % ("9" * 5000), "endless number"),
        (CALL % ("[" * 900 + "]" * 900), "nested too deeply"),
        (CALL % ("[" + "0," * (1 << 20) + "0]"), "more than 1,048,576 values"),
        ('{"text": %s}' % ("[" * 900 + "]" * 900), "as its `text`, not text"),
        (json.dumps({"messages": [assistant("a", weight=0.5)]}), "0.5 as its `weight`, not 0 or 1"),
        (json.dumps({"messages": [user([{"type": "image"}])]}), "not text but `image`"),
        (json.dumps({"messages": [{"from": "function_call", "value": "tide()"}]}), "as its `function_call`"),
        (json.dumps({"instruction": "a", "output": "b", "history": ["c"]}), "as its `history`"),
        (json.dumps({"chosen": [user("a"), GOOD], "rejected": [user("b"), BAD]}), "no prompt that"),
        (json.dumps({"prompt": str([user("a")]), "completion": str([GOOD])}), "not a list of objects"),
    ],
    ids=lambda value: value[-24:],
)
def test_an_odd_record_is_refused_by_its_line(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n{line}\n')
    with pytest.raises(UsageError, match=f"line 2, .*{cause}"):
        report(tmp_path / "a.jsonl")
    assert report(tmp_path / "a.jsonl", skip_bad_records=True)["skipped"] == 1


def test_an_endless_row_is_refused_before_it_fills_the_memory(tmp_path, monkeypatch):
    for module in (formats, tables):
        monkeypatch.setattr(module, "MAX_RECORD_CHARACTERS", 1 << 14)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"text,id\nok,1\n" + b'"a\n",' * 4_000_000, 1))
    parquet.write_table(pyarrow.table({"text": ["a" * (1 << 24)]}), tmp_path / "a.parquet")
    report(write_lines(tmp_path / "warm.jsonl", {"text": "a"}))
    tracemalloc.start()
    for name, place in (("a.csv.gz", "line 3"), ("a.parquet", "row 1")):
        with pytest.raises(UsageError, match=f"{place}, .*longer than 16 MiB"):
            report(tmp_path / name, skip_bad_records=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000
