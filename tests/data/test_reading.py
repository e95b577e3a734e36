import bz2
import csv
import gzip
import io
import json
import lzma
import os
import tracemalloc

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from p2pd.core.config import DataSettings, RunFile
from p2pd.core.config_reader import check_settings, load_settings
from p2pd.core.errors import UsageError
from p2pd.data import formats
from p2pd.data.dataset import Dataset
from p2pd.data.survey import survey
from tests.harness import environment, p2pd

# U+0A0D and U+010A hold the bytes of line ends in UTF-16, and U+2028 is no line end in a file.
PAIRS = [
    {"id": n, "prompt": f'{n}: größer; "a", b\t\u0a0d\u010a\u2028 🙂', "completion": f" one\n\ntwo {n}"}
    for n in range(40)
]
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(records, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def report(path, **settings):
    return survey(Dataset(str(path), check_settings(settings, DataSettings, "node.toml")), 1000)


SHOUTED = [{f" {name.upper()}": value for name, value in pair.items()} for pair in PAIRS]
FORMS = {
    "a.jsonl": lines(PAIRS),
    "a.NDJSON": "\n" + lines(SHOUTED).replace("}\n", "}\n \n\ufeff"),
    "no-suffix": lines(PAIRS),
    "lines.json": lines(PAIRS),
    "a.json": json.dumps(PAIRS, indent=2),
    "flat.JSON": json.dumps(PAIRS),
    "wrapped.json": json.dumps({"version": 2, "data": PAIRS}),
    "pretty.jsonl": "\n".join(json.dumps(pair, indent=1) for pair in PAIRS),
    "pasted.jsonl": "```json\n// ours\n" + lines(PAIRS).replace("}", ", }") + "```",
    "pasted.json": "```\n# ours\n" + json.dumps(PAIRS, indent=1).replace("\n }", ",\n }") + "\n```",
    "pasted.csv": f"```csv\n{table(PAIRS)}```\n".replace("ö", "o\u0308"),
    "a.csv": table(PAIRS),
    "quoted.csv": table(PAIRS, quoting=csv.QUOTE_ALL),
    "a.CSV": "sep=;\nOur prompts, 2026;;\n\n" + table(SHOUTED, delimiter=";") + ";;\n\n",
    "joined.csv": table(PAIRS[:9]) + table(PAIRS[9:]),
    "a.tsv": table(PAIRS, delimiter="\t"),
    "excel.txt": table(PAIRS, delimiter="\t"),
}


@pytest.mark.parametrize("name", FORMS)
def test_however_records_are_saved_they_are_the_same_examples(tmp_path, name):
    clean = report(write(tmp_path / "clean.jsonl", lines(PAIRS)))
    assert clean["samples"] == [{"prompt": p["prompt"], "completion": p["completion"]} for p in PAIRS]
    for encoding in ENCODINGS:
        for newline in ("\n", "\r\n", "\r"):
            saved = FORMS[name].replace("\n", newline).encode(encoding)
            assert report(write(tmp_path / name, saved))["digest"] == clean["digest"], (encoding, newline)
    for ending, module in (("GZ", gzip), ("bz2", bz2), ("xz", lzma)):
        packed = write(tmp_path / f"{name}.{ending}", module.compress(FORMS[name].encode()))
        assert report(packed)["digest"] == clean["digest"]


def test_parquet_folders_and_patterns(tmp_path):
    wanted = report(write(tmp_path / "clean.jsonl", lines(PAIRS)))["digest"]
    folder = tmp_path / "set [1]"
    write(folder / "a/0.csv", table(PAIRS[:7]))
    parquet.write_table(pyarrow.Table.from_pylist(SHOUTED[7:]), folder / "a/1.Parquet", row_group_size=5)
    for name in ("README.md", "logo.png", ".cache/x.txt"):
        write(folder / name, "not data")
    found = report(folder)
    assert (found["digest"], found["format"]) == (wanted, "csv+parquet")
    assert found["ignored_files"] == [str(folder / "README.md"), str(folder / "logo.png")]
    assert report(tmp_path / "set*/**/[01].*")["digest"] == wanted
    test = write(folder / "test.txt", "held out")
    assert test not in Dataset(str(folder), DataSettings(), str(test)).files


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_plain_text_is_cut_into_passages_and_loses_nothing(tmp_path, encoding):
    text = "  Text, or not\n\n\nsecond 🙂\nline\n\n" + "word " * 70_000 + "\n" + "x" * 5000 + "\n"
    path = write(tmp_path / "a.txt", f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    examples = list(Dataset(str(path), DataSettings()))
    assert "".join(example.value for example in examples) == text
    assert max(example.characters for example in examples) <= formats.PASSAGE_CHARACTERS
    assert examples[-1].kind == "ending"


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ({"Messages": [{"Role": "User", "Content": "a"}, CHAT[1]], "prompt": "a"}, None),
        ({"messages": json.dumps(CHAT)}, None),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}, CHAT[1]]}, None),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, None),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, None),
        ({"instruction": "a", "input": None, "output": "b"}, None),
        ({"question": "a", "answer": "b"}, None),
        ({"Q": "a", "A": "b", "text": "c"}, {"instruction": "q", "output": "a"}),
    ],
)
def test_ways_to_write_one_conversation(tmp_path, record, fields):
    path = write(tmp_path / "a.jsonl", lines([record]))
    assert report(path, data_fields=fields)["samples"] == [{"messages": CHAT}]


def test_tables_keep_what_only_looks_like_syntax(tmp_path):
    def texts(name, content):
        return [sample["text"] for sample in report(write(tmp_path / name, content))["samples"]]

    assert texts("a.csv", 'text\nwell, yes; no\n"a ""b"""\n007\n') == ["well, yes; no", 'a "b"', "007"]
    assert texts("a.tsv", 'id\ttext\n1\t"So" he said\n2\t"b"\n') == ['"So" he said', '"b"']
    assert texts("b.csv", 'id, text\n1, "a, b"\n') == ["a, b"]
    assert texts("a.txt", "Well, text, then\nis, prose, too\n") == ["Well, text, then\nis, prose, too"]


GOOD = '{"text": "a"}\r\n\r\n'
BROKEN = [
    ("a.jsonl", GOOD + '{"text": "open\n' + GOOD, "line 3, is not one whole JSON record"),
    ("a.jsonl", GOOD + '{"body": "a", "id": 1}\n' + GOOD, "line 3, lacks .* has: body, id"),
    ("a.jsonl", GOOD + '{"text": ["a"]}\n' + GOOD, r"line 3, has \['a'\] as its `text`"),
    ("a.jsonl", GOOD + '"a"\n' + GOOD, "line 3, is not a JSON object"),
    ("a.jsonl", GOOD + '{"text": "\\ud800"}\n' + GOOD, "line 3, has half of a surrogate"),
    ("a.jsonl", GOOD + "[" * 100_000 + "\n" + GOOD, "line 3, is nested too deeply"),
    ("a.jsonl", GOOD + '{"messages": [{"role": "cat"}]}\n' + GOOD, "line 3, has the role `cat` in message 1"),
    ("a.jsonl", f'{GOOD}{{"text": "é"}}\n{GOOD}'.encode("cp1252"), "line 3, is not UTF-8.*--encoding"),
    ("a.json", '[{"text": "a"},\n\n5,\n{"text": "a"}]', "line 3, is not a JSON object"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,so, then\n3,c\n', r"line 4, has 3 cell\(s\), but the header .* has 2"),
    ("a.csv", 'id,text\n1,a\n2,"b"c\n3,c\n', "line 3, has text after a closing quote"),
    ("a.txt", b"fine\n\nnot\nso\x00\n\nfine", "line 4, holds binary data"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[each[2] for each in BROKEN])
def test_a_broken_record_is_named_or_skipped_and_counted(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=f"{name}, {message}"):
        report(write(tmp_path / name, content))
    found = report(tmp_path / name, skip_bad_records=True)
    assert (found["examples"], found["skipped"], len(found["problems"])) == (2, 1, 1)


UNUSABLE = [
    ("a.txt", b"\xef\xbb\xbf\r\n \r\n", "is empty"),
    ("a.csv", "text\n", "is empty"),
    ("a.csv", "Title\nid;body\n1;a\n", "line 2, lacks .* has: id, body.*--field text=NAME"),
    ("a.csv", "text,Text\na,b\n", "ambiguous: it can be read by `text` or `Text`"),
    ("a.csv", "text,prompt,completion\na,b,c\n", r"by `text` or `prompt` \+ `completion`"),
    ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2, opens a quote"),
    ("a.json", '[{"text": "a"},\n{"text": "b"}\n', "line 3, .*cut short"),
    ("a.json", '[{"text": "a"},\n{"text":\n b}]', "line 3, is not valid JSON"),
    ("a.jsonl", '{"prompt": "a", "completion": " "}\n', "None of the 1 record"),
    ("a.jsonl", '{"body": "a"}\n', "Every record is broken.*has: body"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "damaged or cut short"),
    ("a.parquet", b"PAR1\0\0\0\0 cut short", "damaged or cut short"),
    ("a.xlsx", b"PK\x03\x04", "Office file.*CSV"),
]


@pytest.mark.parametrize(("name", "content", "message"), UNUSABLE, ids=[each[2] for each in UNUSABLE])
def test_what_skipping_cannot_mend(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        report(write(tmp_path / name, content), skip_bad_records=True)


def test_places_without_data(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    for name, message in (
        ("no", "No such file"),
        ("", "holds no"),
        ("*.x", "matches no"),
        ("pipe", "not a file"),
    ):
        with pytest.raises(UsageError, match=message):
            report(tmp_path / name)
    monkeypatch.setattr(formats, "MAX_RECORD_CHARACTERS", 1000)
    with pytest.raises(UsageError, match="line 3, is longer"):
        report(write(tmp_path / "a.jsonl", GOOD + "x" * 2000))


@given(
    name=st.sampled_from(sorted(FORMS)),
    at=st.integers(0, 400),
    junk=st.binary(max_size=4),
    skip=st.booleans(),
)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path_factory, name, at, junk, skip):
    content = FORMS[name].encode()
    path = write(tmp_path_factory.getbasetemp() / "fuzz" / name, content[:at] + junk + content[at + 2 :])
    try:
        assert report(path, skip_bad_records=skip)["examples"]
    except UsageError as error:
        assert name in error.message


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.csv.gz"])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    records = [{"text": "word " * 4000}] * 1000
    content = (table(records) if "csv" in name else json.dumps(records)).encode()
    content = content.replace(b"{", b"") if name == "a.txt" else content
    dataset = Dataset(
        str(write(tmp_path / name, gzip.compress(content, 1) if "gz" in name else content)), DataSettings()
    )
    tracemalloc.start()
    characters = sum(example.characters for example in dataset)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3_000_000 < 20_000_000 <= characters


@pytest.mark.slow
def test_the_command_needs_no_home_or_torch_and_keeps_text_as_text(tmp_path):
    path = write(tmp_path / "a.csv", "Q;A\né\x1b[2J;b\nc;\nd;e;f\n".encode("cp1252"))
    options = ("--field", "prompt=q", "--field", "completion=a", "--skip-bad", "--encoding", "cp1252")
    shown = p2pd("data", path, *options, env=environment() | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert " torch" not in shown.stderr
    for words in (
        "é\\x1b[2J",
        "prompt=Q, completion=A",
        "1 with nothing to learn from",
        "line 4, has 3 cell",
    ):
        assert words in shown.stdout
    refused = p2pd("data", path, "--field", "prompt=q", check=False)
    assert (refused.returncode, "`prompt` and `completion`" in refused.stderr) == (2, True)


def test_settings_pasted_from_a_page_mean_what_they_say(tmp_path):
    text = '```toml\nname\xa0= "a\xa0B"  # it\'s\n[train]\nbatch_size = "8"\noptimizer = "Muon"\n```\n'
    run = load_settings(write(tmp_path / "run.toml", text), RunFile)
    assert (run.name, run.train.batch_size, run.train.optimizer) == ("a\xa0B", 8, "muon")
