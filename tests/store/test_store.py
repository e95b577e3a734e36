"""Artifact files, the ledger and the pruning policy, on a real disk."""

import errno
import os
import sqlite3
from contextlib import closing

import pytest

from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.home import Home
from p2pd.core.records import SignedHead
from p2pd.store.ledger import Run
from p2pd.store.pruning_policy import milestones, retention
from p2pd.store.store import Store
from tests.simulation import records
from tests.store.support import FIRST, ME, OTHER, branch, described, put


@pytest.fixture
def store(tmp_path):
    with Store(Home(tmp_path), ME.peer_id) as opened:
        yield opened


def test_a_download_reuses_held_chunks_verifies_the_rest_and_resumes(store):
    put(store, b"shared", b"old")
    wanted = described(b"new", b"shared", b"newer")
    with closing(store.artifacts.download(wanted)) as download:
        assert download.missing() == [0, 2]
        with pytest.raises(Refusal, match="wrong hash"):
            download.write(0, b"bad")
        download.write(0, b"new")
        assert [store.artifacts.read_chunk(wanted.id, at) for at in range(3)] == [b"new", b"shared", None]
    assert not store.artifacts.has(wanted.id)

    store.artifacts.recover()
    with closing(store.artifacts.download(wanted)) as download:
        assert download.missing() == [2]
        download.write(2, b"newer")
        download.finish()
    path = store.artifacts.path(wanted.id)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"newsharednewer", 0o444)


def test_a_damaged_chunk_is_never_read_and_only_it_is_fetched_again(store):
    descriptor = put(store, b"one", b"two", b"six")
    path = store.artifacts.path(descriptor.id)
    path.chmod(0o644)
    path.write_bytes(b"onetWosix")

    assert store.artifacts.read_chunk(descriptor.id, 1) is None
    assert (store.artifacts.has(descriptor.id), store.artifacts.take_damaged()) == (False, [descriptor.ref])
    with closing(store.artifacts.download(descriptor)) as download:
        assert download.missing() == [1]


def test_recovery_notices_a_file_that_is_gone(store):
    descriptor = put(store, b"bytes")
    store.artifacts.path(descriptor.id).unlink()
    store.artifacts.recover()
    assert store.artifacts.lengths() == {}


def test_a_reorg_rewrites_the_chain_and_keeps_the_displaced_heads(store):
    ours, ledger = branch(FIRST, ME, 4), store.ledger
    theirs = branch(ours[0], OTHER, 2)
    for signed in (FIRST, *ours):
        ledger.adopt(signed)
    assert ledger.own_work()[1] == 400

    ledger.adopt(theirs[1], (theirs[0],))

    assert [entry.signed for entry in ledger.chain()] == [FIRST, ours[0], *theirs]
    assert ledger.own_work()[1] == 100
    assert store.find_head(ours[3].head.id[:8]) == ours[3]
    assert store.find_head("2") == theirs[0]
    with pytest.raises(P2pdError, match="its tip is round 3"):
        store.find_head("4")


def test_a_joiners_history_grows_backwards_only_where_ids_link(store):
    line, ledger = [FIRST, *branch(FIRST, OTHER, 300)], store.ledger
    ledger.adopt(line[-1])

    assert not ledger.extend_history(tuple(line[:100]))
    assert ledger.extend_history(tuple(line[100:-1])) == line[100].head
    assert ledger.oldest().signed == line[100]
    assert ledger.extend_history(tuple(line[:100])) is None
    assert [entry.signed.head.round for entry in ledger.chain()] == list(range(301))
    assert [entry.signed.head.round for entry in ledger.chain(2, before_round=7)] == [5, 6]


def test_a_gap_in_the_chain_hides_neither_the_best_head_nor_the_merged_work(store, monkeypatch):
    ledger, ours = store.ledger, [FIRST, *branch(FIRST, ME, 300)]
    theirs = branch(ours[-1], OTHER, 50)
    ledger.adopt(ours[-1], tuple(ours[:-1]))
    ledger.set_eval_loss(ours[7].head.id, 1.0)

    ledger.adopt(theirs[-1], tuple(theirs[-12:-1]))
    assert (ledger.best().signed, ledger.own_work()[1]) == (ours[7], 30_000)
    assert ledger.oldest().signed == theirs[-12]
    assert [entry.signed for entry in ledger.chain(14)] == ours[-2:] + theirs[-12:]

    decode, decoded = SignedHead.decode, []
    monkeypatch.setattr(SignedHead, "decode", lambda data: decoded.append(data) or decode(data))
    assert ledger.extend_history(tuple(theirs[:-12])) is None
    assert len(decoded) <= 50  # the gap's heads, and none of those under it
    assert [entry.signed for entry in ledger.chain()] == ours + theirs
    assert (ledger.oldest().signed, ledger.own_work()[1]) == (FIRST, 30_000)


def test_rounds_under_a_gap_give_way_once_they_prove_to_be_another_branch(store):
    ledger, ours = store.ledger, [FIRST, *branch(FIRST, ME, 40)]
    theirs = branch(ours[5], OTHER, 80)
    ledger.adopt(ours[-1], tuple(ours[:-1]))
    ledger.set_eval_loss(ours[3].head.id, 2.0)
    ledger.set_eval_loss(ours[9].head.id, 1.0)
    assert ledger.own_work()[1] == 4000

    ledger.adopt(theirs[-1])
    while (oldest := ledger.oldest().signed) != FIRST:
        at = theirs.index(oldest)
        ledger.extend_history(tuple(theirs[max(0, at - 7) : at]))

    assert [entry.signed for entry in ledger.chain()] == ours[:6] + theirs
    assert (ledger.best().signed, ledger.own_work()[1]) == (ours[3], 500)


def test_counting_the_merged_work_reads_only_the_latest_rounds(store, monkeypatch):
    ledger, line = store.ledger, [FIRST, *branch(FIRST, ME, 300)]
    ledger.adopt(line[-2], tuple(line[:-2]))
    assert ledger.own_work()[1] == 29_900
    ledger.adopt(line[-1])
    rows, read = store._database.rows, []
    monkeypatch.setattr(store._database, "rows", lambda *query: read.extend(rows(*query)) or rows(*query))

    assert ledger.own_work()[1] == 30_000
    assert len(read) < 20
    ledger.adopt(line[10])
    assert ledger.own_work()[1] == 1000


def test_a_node_that_was_away_keeps_its_old_heads(store):
    line, ledger = [FIRST, *branch(FIRST, OTHER, 60)], store.ledger
    ledger.run = Run(*records.found("store"))

    def adopt_and_prune(round_, ancestors=()):
        weights = line[round_].head.weights
        store._database.write("INSERT OR IGNORE INTO artifacts VALUES (?, 1, 0, x'')", weights.id)
        ledger.adopt(line[round_], ancestors)
        held = store.artifacts.lengths()
        keep, _ = retention(ledger, []).keep(set(), held, 1000)
        store.artifacts.remove(store.artifacts.holds.condemn(held.keys() - keep))
        return [round_ for round_, _ in ledger.held_weights()]

    for round_ in range(41):
        before = adopt_and_prune(round_)
    assert before == [40, 39, 38, 37, 36, 32, 16, 0]
    assert adopt_and_prune(60, tuple(line[49:60])) == [60, *before]
    ledger.extend_history(tuple(line[:49]))
    assert adopt_and_prune(60) == [60, 40, 32, 0]


def test_an_unreadable_sector_counts_as_damage(store, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    descriptor = put(store, b"bytes")
    monkeypatch.setattr(os, "pread", fail)
    assert (store.artifacts.check(descriptor.id), store.artifacts.take_damaged()) == (False, [descriptor.ref])


def test_milestones_are_few_and_a_dropped_one_is_never_wanted_again():
    dropped = set()
    for tip in range(8, 3000):
        dropped |= set(milestones(tip - 1)) - set(milestones(tip))
        assert not dropped & set(milestones(tip))
    assert milestones(1000) == [1000, 996, 992, 976, 960, 896, 768, 512, 0]


def test_a_ledger_from_a_newer_release_is_refused_untouched(tmp_path):
    home = Home(tmp_path)
    with closing(sqlite3.connect(home.ledger_file)) as database:
        database.execute("PRAGMA user_version = 99")
    before = home.ledger_file.read_bytes()
    with pytest.raises(P2pdError, match="Upgrade p2pd"):
        Store(home, ME.peer_id)
    assert home.ledger_file.read_bytes() == before


def test_a_file_that_is_no_ledger(tmp_path):
    Home(tmp_path).ledger_file.write_bytes(b"not a database" * 100)
    with pytest.raises(P2pdError, match="damaged"):
        Store(Home(tmp_path), ME.peer_id)
