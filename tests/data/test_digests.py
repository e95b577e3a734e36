"""Awkward files keep the digests that release 0.1.0 gave them, or nodes would disagree on a dataset."""

import bz2
import gzip
import io
import json
import lzma
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from p2pd.core.config import DataSettings
from p2pd.data import formats
from p2pd.data.dataset import Dataset
from p2pd.data.survey import survey

# Recorded with 0.1.0's own code. A new file's digest comes from there too, never from this tree.
DIGESTS = json.loads(Path(__file__).with_name("digests_0.1.0.json").read_text())
PROSE = "“Größer,” he said.\r\n\r\nThen o\u0308 came,\rand went.\n"
LINES = b'{"text": "one"}\n{"text": "two"}\n'


def as_parquet(**columns):
    file = io.BytesIO()
    parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


FILES = {
    "numbers.json": f'[{{"text": {10**40}}}, {{"text": 1e999}}, {{"text": NaN}}, {{"text": 1.50}}]',
    "surrogates.json": r'[{"text": "\ud83d\ude42", "unused": "\udc00"}]',
    "raw-line-ends.json": '[{"text": "a\nb\tc"}]',
    "strings.json": '["a", "b"]["c"]',
    "joined.json": '{"text": "a"}{"text": "b"},\n\ufeff{"text": "c"}\x1a',
    "no-commas.json": '[{"text": "a"} {"text": "b"},,]',
    "pasted.json": '```json\n# ours\n[\n// first\n{"text": "a, ]", "ids": [1,],},\n]\n```',
    "wrapped.json": '{"tags": ["x"], "rows": [{"question": "q", "answer": "a"}]}',
    "repeated-key.jsonl": '{"text": "a", "text": "b"},\n// note\n{"Text ": "c",}\n',
    "skip-bad.jsonl": LINES + b"{'text': 'no'}\n" + b'{"text": "\xff"}\n{"text": "\\ud800"}\n' + LINES,
    "skip-bad.json": b'[{"text": "a"}, 5, {"text": "\xff"}, {"text": ["b"]}, {"text": "c"}]',
    "chat.csv": 'messages\n"[{""from"":""human"",""value"":""a""},{""from"":""gpt"",""value"":""b""}]"\n',
    "title.csv": "Our prompts, 2026\n\nid;text\n1;a, b\n2;c, d\n",
    "comma-in-a-name.csv": "cost, EUR;text\n1,5;a\n2,5;b\n",
    "one-column.csv": "text\nwell, yes\nno, sir\n",
    "padded.csv": "id | text | by\n1 | a b  | c\n",
    "spaced.csv": 'id, "text"\n1, "a, b"\n',
    "unquoted.tsv": 'id\ttext\n1\t"So" he said\n',
    "table.txt": "prompt\tcompletion\na\t b\n",
    "cp1252.csv": "text\n“Größer” €\n".encode("cp1252"),
    "cp1252-but-marked.txt": PROSE.encode("utf-8-sig"),
    "utf-16.txt": PROSE.encode("utf-16"),
    "utf-16-be.txt": f"\ufeff{PROSE}".encode("utf-16-be"),
    "utf-16-le-unmarked.txt": PROSE.encode("utf-16-le"),
    "utf-16-be-unmarked.txt": f"日本 {PROSE}".encode("utf-16-be"),
    "utf-32.txt": PROSE.encode("utf-32"),
    "like-utf-7.txt": "+/v8 is no mark\n",
    "like-bzip2.txt": "BZh is no archive\n",
    "like-parquet.txt": "PAR1 is no table\n",
    "long.txt": "word " * 1000 + "\n" + "x" * 3000,
    "gzip.jsonl": gzip.compress(LINES),
    "plain.jsonl.gz": LINES,
    "xz.jsonl.gz": lzma.compress(LINES) * 2,
    "padded.jsonl.gz": gzip.compress(LINES) * 3 + bytes(512),
    "trailer.jsonl.bz2": bz2.compress(LINES) + b"signed",
    "bytes.parquet": as_parquet(text=["é".encode(), None], id=[1, 2]),
    "parquet.dat.gz": gzip.compress(as_parquet(prompt=["a"], completion=[4.5])),
}


def digest(folder, name):
    content = FILES[name]
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    settings = DataSettings(
        data_encoding="cp1252" if name.startswith("cp1252") else None,
        skip_bad_records=name.startswith("skip-bad"),
    )
    return survey(Dataset(str(folder / name), settings), 0)["digest"]


@pytest.mark.parametrize("name", FILES)
def test_a_file_keeps_its_digest(tmp_path, name):
    assert digest(tmp_path, name) == DIGESTS[name]


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith(".json")])
def test_json_is_the_same_wherever_a_read_ends(tmp_path, monkeypatch, name):
    for characters in range(1, 30):
        monkeypatch.setattr(formats, "_READ_CHARACTERS", characters)
        assert digest(tmp_path, name) == DIGESTS[name], characters
