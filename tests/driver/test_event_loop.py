"""Work whose cost grows with the model or the run stays off the event loop. And holds, on a real store."""

import errno
import os
import shutil
import threading
from types import SimpleNamespace

import pytest
import trio

from p2pd.core.holds import Hold
from p2pd.core.home import Home
from p2pd.daemon.handover import Handover
from p2pd.daemon.maintenance.pruner import Pruner
from p2pd.daemon.runtime import Runtime
from p2pd.store import ledger
from p2pd.store.ledger import Run
from p2pd.store.store import Store
from tests.simulation import records
from tests.store.support import FIRST, ME, OTHER, branch, put


@pytest.fixture
def store(tmp_path):
    with Store(Home(tmp_path), ME.peer_id) as opened:
        opened.ledger.run = Run(*records.found("store"))
        yield opened


@pytest.fixture
async def pruner(store, nursery):
    view = SimpleNamespace(leases=frozenset({1}), candidates=())
    driver = SimpleNamespace(view=lambda: view, events=SimpleNamespace(post=lambda _: None))
    return Pruner(Runtime(nursery), store, SimpleNamespace(spare=()), driver, lambda: 10**9)


def note_threads(monkeypatch, owner, name):
    threads, original = [], getattr(owner, name)

    def noted(*arguments):
        threads.append(threading.current_thread())
        return original(*arguments)

    monkeypatch.setattr(owner, name, noted)
    return threads


async def test_without_hard_links_a_head_is_copied_once_and_in_a_thread(store, tmp_path, monkeypatch):
    def no_links(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", no_links)
    copies = note_threads(monkeypatch, shutil, "copyfile")
    handover = Handover(tmp_path / "handover", store.artifacts, SimpleNamespace(subfolder=lambda *_: None))
    head = FIRST.head.replace(weights=put(store, b"weights").ref)

    for _ in range(3):
        assert (await handover.offer_head(head, handover.folder)).read_bytes() == b"weights"
    assert len(copies) == 1 and threading.current_thread() not in copies


async def test_pruning_decodes_heads_only_in_a_thread(store, pruner, monkeypatch):
    *ancestors, tip = branch(FIRST, OTHER, 60)
    store.ledger.adopt(tip, (FIRST, *ancestors))
    litter = put(store, b"litter")
    decodes = note_threads(monkeypatch, ledger, "_decode_head")

    await pruner.prune()
    assert len(decodes) >= 60 and threading.current_thread() not in decodes
    assert not store.artifacts.path(litter.id).exists()


async def test_an_artifact_is_pruned_when_its_last_hold_has_gone(store, pruner):
    ref = put(store, b"bytes").ref
    with Hold(store.artifacts.holds, [ref]):
        with Hold(store.artifacts.holds, [ref]):
            await pruner.prune()
        await pruner.prune()
        assert store.artifacts.intact(ref.id)
    await pruner.prune()
    assert not store.artifacts.has(ref.id)


async def test_what_was_held_while_the_ledger_was_read_is_spared(store, pruner, monkeypatch):
    ref, plan = put(store, b"bytes").ref, pruner.plan

    async def overtaken():
        planned = await plan()
        with Hold(store.artifacts.holds, [ref]):
            await trio.lowlevel.checkpoint()  # here a job would commit the head that names it
        return planned

    monkeypatch.setattr(pruner, "plan", overtaken)
    await pruner.prune()
    assert store.artifacts.has(ref.id) and store.artifacts.intact(ref.id)


def test_a_condemned_artifact_is_gone_at_once_unless_it_is_added_again(store):
    artifacts, ref = store.artifacts, put(store, b"bytes").ref
    doomed = artifacts.holds.condemn({ref.id})
    with Hold(artifacts.holds, [ref]):
        assert not artifacts.has(ref.id)
        put(store, b"bytes")
        artifacts.remove(doomed)
        assert artifacts.has(ref.id) and artifacts.intact(ref.id)


async def test_a_removal_that_fails_is_finished_by_the_next_pruning(store, pruner, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def keeps_all():
        return {ref.id}, set()

    ref = put(store, b"bytes").ref
    with monkeypatch.context() as patch, pytest.raises(OSError, match="space"):
        patch.setattr(store.artifacts, "_forget", fail)
        await pruner.prune()
    assert not store.artifacts.has(ref.id)

    monkeypatch.setattr(pruner, "plan", keeps_all)
    await pruner.prune()
    assert store.artifacts.lengths() == {}
