"""A file is overwritten only when nobody can still read it."""

import os

import pytest

from p2pd.store.spare_files import SpareFiles
from p2pd.tensors.container import mapped


@pytest.mark.parametrize("reader", ["open", "mapped", "linked"])
def test_a_file_is_reused_once_its_last_reader_has_gone(tmp_path, reader):
    spares, head, link, draft = SpareFiles(), tmp_path / "head", tmp_path / "link", tmp_path / "draft"
    head.write_bytes(b"weights")
    held = {"open": head.open, "mapped": lambda: mapped(head), "linked": lambda: os.link(head, link)}[
        reader
    ]()
    spares.add(head)

    spares.move_to(draft)
    assert not draft.exists()
    if reader == "open":
        held.close()
    del held
    link.unlink(missing_ok=True)
    spares.move_to(draft)
    assert draft.read_bytes() == b"weights"


def test_only_a_few_are_kept(tmp_path):
    spares = SpareFiles()
    for name in range(20):
        (tmp_path / str(name)).touch()
        spares.add(tmp_path / str(name))
    assert 0 < len(list(tmp_path.iterdir())) < 6
    spares.clear()
    assert not list(tmp_path.iterdir())
