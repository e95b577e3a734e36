import json
import tracemalloc
from collections import Counter

import pytest
import torch

from p2pd.core.errors import UsageError
from p2pd.learner.builtin.batches import Batches
from p2pd.learner.builtin.corpus import MAX_RECORD_BYTES, Corpus
from p2pd.learner.builtin.tiny import tiny_tokenizer

# U+0A0D and U+010A hold the bytes of line ends in UTF-16, and U+2028 is no line end in a file.
LINES = [f"{number} größer \u0a0d\u010a\u2028 🙂 " + "word " * (number % 9) for number in range(120)]
RECORDS = [json.dumps({"id": 1, "text": line}, ensure_ascii=False) for line in LINES]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


def read(path, block_bytes=200):
    corpus = Corpus(path, block_bytes)
    return [text for block in range(corpus.blocks) for text in corpus.texts(block)]


def write(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_however_a_file_is_saved_and_cut_it_reads_the_same(tmp_path, encoding, newline):
    text = write(tmp_path / "a.txt", newline.join(["", *LINES, ""]), encoding)
    records = write(tmp_path / "a.JSONL", newline + (newline + " " + newline).join(RECORDS), encoding)
    for block_bytes in (7, 64, 1 << 20):
        assert "".join(read(text, block_bytes)) == "\n".join(["", *LINES, ""])
        assert read(records, block_bytes) == LINES


def test_records_are_recognised_without_their_extension_and_in_any_case(tmp_path):
    assert read(write(tmp_path / "data", '\n{"Text": "a"}\n\ufeff{"TEXT": "b"}\n{"text": ""}')) == ["a", "b"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"text": "open', "not one whole JSON record"),
        ('{"body": "a", "id": 1}', "has: body, id"),
        ('{"text": null}', "null as its `text`"),
        ('["a"]', "not a JSON object"),
        ('{"text": "\\ud800"}', "surrogate"),
        ("[" * 100_000, "too deeply"),
    ],
    ids=lambda value: value[:12],
)
def test_a_broken_record_is_named_by_file_and_line(tmp_path, encoding, record, cause):
    path = write(tmp_path / "a.jsonl", "\r\n".join([*RECORDS[:99], "", record, *RECORDS]), encoding)
    with pytest.raises(UsageError, match=rf"a\.jsonl, line 101, .*{cause}.*`eval_data` in node\.toml"):
        Corpus(path, 200, "eval_data")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", b"", "holds no text"),
        ("blank.jsonl", b"\xef\xbb\xbf\r\n \r\n", "holds no text"),
        ("latin.txt", b"fine\ncaf\xe9\n", "line 2, is not UTF-8"),
        ("program", b"ELF and more\n\x01\x00\x02", "line 2, holds binary"),
        ("table.CSV", b"text\nhello\n", r"a \.CSV file"),
        ("array.json", b'[\n {"text": "a"}\n]', "a JSON array, not JSON Lines.*jq"),
    ],
)
def test_unusable_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        Corpus(tmp_path / name, 200)


def test_a_missing_file_a_folder_and_an_endless_record(tmp_path):
    endless = write(tmp_path / "a.jsonl", RECORDS[0] + "\n" + "x" * (MAX_RECORD_BYTES + 20_000))
    for path, message in (
        (tmp_path / "no", "not exist"),
        (tmp_path, "not a file"),
        (endless, "line 2, is longer"),
    ):
        with pytest.raises(UsageError, match=message):
            Corpus(path, 4096)


def test_a_large_file_without_line_ends_is_read_in_bounded_memory(tmp_path):
    path, tokenizer = write(tmp_path / "a.txt", "größer " * 5_000_000), tiny_tokenizer()
    tracemalloc.start()
    batch = Batches(Corpus(path, 4096), tokenizer, "seed").take(16, 512)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "größer größer" in tokenizer.decode(batch[-1])
    assert peak < path.stat().st_size / 20


def test_a_pass_holds_each_record_once_and_ranks_share_it(tmp_path):
    corpus, tokenizer = Corpus(write(tmp_path / "a.jsonl", "\n".join(RECORDS)), 200), tiny_tokenizer()
    size = sum(len(line.encode()) + 1 for line in LINES)

    def records(length, *who):
        text = tokenizer.decode(Batches(corpus, tokenizer, *who).take(1, length)[0])
        return text.split(tokenizer.eos_token)[:-1]

    assert Counter(records(2 * size, "a")) == Counter(2 * LINES)
    assert LINES != records(size, "a") != records(size, "b")
    assert set(records(size // 3, "a", 0, 2)).isdisjoint(records(size // 3, "a", 1, 2))


def test_a_position_resumes_the_stream_exactly(tmp_path):
    corpus = Corpus(write(tmp_path / "a.txt", "\n".join(LINES)), 200)
    first, second = (Batches(corpus, tiny_tokenizer(), "seed") for _ in range(2))
    first.take(3, 111)
    second.seek(first.position)
    assert torch.equal(first.take(40, 333), second.take(40, 333))
