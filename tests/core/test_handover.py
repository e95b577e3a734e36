"""The folder in which the daemon offers heads to its learner."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest

from p2pd.core.home import Home
from p2pd.daemon.handover import Handover
from p2pd.store.store import Store
from tests.store.support import FIRST, ME, put


async def test_a_copy_that_fills_the_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    def no_links(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    def half_a_copy(_source, target):
        target.write_bytes(b"wei")
        raise OSError(errno.ENOSPC, "No space left on device")

    with Store(Home(tmp_path), ME.peer_id) as store:
        handover = Handover(
            tmp_path / "handover", store.artifacts, SimpleNamespace(subfolder=lambda *_: None)
        )
        head = FIRST.head.replace(weights=put(store, b"weights").ref)
        monkeypatch.setattr(os, "link", no_links)
        monkeypatch.setattr(shutil, "copyfile", half_a_copy)

        with pytest.raises(OSError, match="No space"):
            await handover.offer_head(head, handover.folder)
    assert list(handover.folder.iterdir()) == [handover.base_folder]
