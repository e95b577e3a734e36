import json
import sqlite3
from collections import Counter
from itertools import islice

import pytest

from p2pd.core.config import DataSettings
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.records import LOTS, MAX_PASSES, Claim
from p2pd.data import spool as spool_module
from p2pd.data.dataset import Dataset
from p2pd.data.sharing import ShareReader
from p2pd.data.spool import Spool, spooling
from tests.data.sharing import distinct_share


def write(path, count, tail=""):
    path.write_text("".join(json.dumps({"text": f"{number:08}"}) + "\n" for number in range(count)) + tail)
    return path


def filled(path, **settings):
    """A spool with one record in each block."""
    file = path.with_suffix(".sqlite")
    with spooling(Dataset(str(path), DataSettings(**settings)), file, 8):
        spool = Spool(file)
        assert spool.block(1 << 40) is None
        return spool


def numbers(reader, count):
    return [int(block[0].value) for block in islice(reader, count)]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    with filled(write(tmp_path_factory.mktemp("large") / "a.jsonl", 3 * LOTS + 5)) as spool:
        yield spool


@pytest.mark.parametrize(
    ("speeds", "starts"), [([1] * 4, None), ([1, 2, 3, 4], None), ([1] * 4, [0, 2, 3, 6]), ([1] * 8, None)]
)
def test_nodes_read_different_examples_in_the_first_epoch(large, speeds, starts):
    assert min(distinct_share(large, speeds, 10, seed, starts) for seed in range(3)) >= 0.95


def test_nodes_that_never_hear_of_each_other_overlap(large):
    assert distinct_share(large, [1] * 4, rounds=1) < 0.75


def test_each_pass_holds_every_block_once_in_a_new_order(large):
    count = large.state.blocks
    read = numbers(ShareReader(large, "run", "a"), 2 * count)
    assert Counter(read[:count]) == Counter(read[count:]) == Counter(range(count))
    assert read[:count] != read[count:]


def test_a_node_takes_over_the_share_of_one_that_left_and_ranks_keep_apart(large):
    stays, leaves = ShareReader(large, "run", "a"), ShareReader(large, "run", "b")
    theirs = {number % LOTS for number in numbers(leaves, 100)}
    stays.hear({"b": Claim(coverage=leaves.coverage, work=1)})
    rest = [number for number in range(large.state.blocks) if number % LOTS not in theirs]
    assert sorted(numbers(stays, len(rest))) == rest
    first, second = (numbers(ShareReader(large, "run", "a", rank, 2), 1000) for rank in range(2))
    assert set(first).isdisjoint(second)


def test_a_place_resumes_exactly_and_only_in_its_dataset(large, tmp_path):
    first, second = ShareReader(large, "run", "a"), ShareReader(large, "run", "a")
    numbers(first, 50)
    assert second.seek(first.place)
    assert numbers(second, 50) == numbers(first, 50)
    with filled(write(tmp_path / "a.jsonl", 30)) as other:
        stranger = ShareReader(other, "run", "b")
        stranger.hear({"a": Claim(coverage=first.coverage, work=1)})
        assert (stranger.seek(first.place), stranger.holders, stranger.coverage.taken) == (False, set(), "0")
    assert ShareReader(large, "another run", "a").coverage.dataset != first.coverage.dataset


def test_an_absurd_claim_stops_nobody(large):
    reader = ShareReader(large, "run", "a")
    reader.hear(
        {"b": Claim(coverage=reader.coverage.replace(passes=MAX_PASSES, taken="f" * 256), work=1 << 40)}
    )
    assert len(set(numbers(reader, 20))) == 20
    assert reader.coverage.passes == MAX_PASSES


def test_a_spool_is_kept_until_its_data_changes_or_it_is_damaged(tmp_path):
    path = write(tmp_path / "a.jsonl", 30)
    with filled(path) as spool, sqlite3.connect(path.with_suffix(".sqlite")) as db:
        identity = spool.state.identity
        db.execute("UPDATE blocks SET examples = 'x' WHERE number = 3")
    db.close()
    with filled(path) as spool, pytest.raises(P2pdError, match="damaged"):
        spool.block(3)
    with filled(path) as spool:
        assert spool.block(3)[0].value == "00000003"
    path.with_suffix(".sqlite").write_bytes(b"junk" * 99)
    with filled(write(path, 31)) as spool:
        assert (spool.state.blocks, spool.state.identity == identity) == (31, False)
    (tmp_path / "b.csv").write_text("Text\r\n" + "".join(f"{number:08}\r\n" for number in range(30)))
    with filled(tmp_path / "b.csv") as spool:
        assert spool.state.identity == identity


@pytest.mark.slow
def test_a_fault_far_into_the_file_is_found_behind_training(tmp_path):
    path = write(tmp_path / "a.jsonl", 2 * LOTS, tail="{oops\n")
    for _ in range(2):
        with pytest.raises(UsageError, match=f"line {2 * LOTS + 1}, is not one whole"):
            filled(path)
    with filled(path, skip_bad_records=True) as spool:
        assert (spool.state.blocks, spool.state.skipped) == (2 * LOTS, 1)


def test_a_writer_that_dies_is_noticed_and_the_next_goes_on(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", LOTS + 9)
    with monkeypatch.context() as patch, pytest.raises(P2pdError, match="ended with code 1"):
        patch.setattr(spool_module.sys, "executable", "/bin/false")
        filled(path)
    with filled(path) as spool:
        assert spool.block(LOTS + 8)[0].value == f"{LOTS + 8:08}"
