"""The recorded disk forgets what it may, and nothing else."""

import subprocess
import sys
from contextlib import closing

import pytest

from tests.power_loss.disk import BLOCK, NamesFirst, OnlySynced, Torn, power_cuts
from tests.power_loss.recorder import Recorder, build_library

pytestmark = pytest.mark.slow

PRELUDE = """
import os

def write(name, data):
    with open(name, "ab") as file:
        file.write(data)

def sync(name, how=os.fsync):
    descriptor = os.open(name, os.O_RDONLY)
    how(descriptor)
    os.close(descriptor)
"""


@pytest.fixture
def cut_after(tmp_path):
    """Runs a script on a recorded disk, and then cuts the power."""
    with closing(Recorder(tmp_path / "disk", build_library(tmp_path), lambda: None)) as recorder:

        def run(script):
            command = [*recorder.prefix, sys.executable, "-c", PRELUDE + script]
            subprocess.run(command, cwd=tmp_path / "disk", check=True)
            recorder.record()
            return list(power_cuts(recorder.moments))[-1]

        yield run


def files(image):
    return {path: b"".join(blocks) for path, _mode, blocks in image if blocks is not None}


def test_names_and_bytes_each_need_their_own_sync(cut_after):
    cut = cut_after(
        "write('both', b'1'); sync('both', os.fdatasync); write('name', b'2'); sync('.');"
        "write('bytes', b'3'); sync('bytes'); os.mkdir('new'); write('new/in', b'4'); sync('new')"
    )

    assert files(cut.image(OnlySynced())) == {"both": b"1", "name": b""}
    assert files(cut.image(NamesFirst())) == {"both": b"1", "name": b"", "bytes": b"3", "new/in": b""}


def test_synced_bytes_follow_a_rename_and_not_a_reused_inode(cut_after):
    cut = cut_after(
        "write('draft', b'1'); sync('draft'); os.rename('draft', 'moved');"
        "write('old', b'2'); sync('old'); os.unlink('old'); write('new', b'3'); sync('.')"
    )

    assert files(cut.image(OnlySynced())) == {"moved": b"1", "new": b""}


def test_a_torn_write_spares_what_was_synced(cut_after):
    cut = cut_after(f"write('log', b'a' * 100); sync('log'); sync('.'); write('log', b'b' * {3 * BLOCK})")

    left = [files(cut.image(Torn(), seed))["log"] for seed in range(50)]

    assert all(data.startswith(b"a" * 100) for data in left)
    assert any(data.endswith(b"b") and len(data) < 3 * BLOCK for data in left), "cut short"
    assert any(data.endswith(b"\0") for data in left), "a size without its bytes"
    assert any(b"\0b" in data for data in left), "a hole"
