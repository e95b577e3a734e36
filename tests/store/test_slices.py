"""Slices as artifacts: what an author signs for them, and what a reducer refuses."""

from types import SimpleNamespace

import numpy as np
import pytest

from p2pd.core.holds import Hold
from p2pd.core.home import Home
from p2pd.core.records import Head
from p2pd.store.ledger import Run
from p2pd.store.slices import Slicer
from p2pd.store.store import Store
from p2pd.tensors.exchange import describe, screen_delta
from tests.simulation import records
from tests.store.support import ME
from tests.tensors.support import refused, write_delta


@pytest.fixture
def author(tmp_path):
    manifest, genesis = records.found("slices", 2, values=1024, merge={"codec": "fp32"})
    with Store(Home(tmp_path), ME.peer_id) as store:
        store.ledger.run = Run(manifest, genesis)
        slicer = Slicer(store.artifacts, store.ledger)

        def candidate(last_bytes=None):
            file = write_delta(tmp_path, "x", {"w": np.arange(1024, dtype=np.float32)}, genesis.exchanged)
            norm = screen_delta(file, genesis.exchanged, "fp32")
            if last_bytes:
                file.write_bytes(file.read_bytes()[:-4] + last_bytes)
            descriptor = describe(file, kind="delta", schema_hash=genesis.schema_hash)
            store.artifacts.add(file, descriptor)
            found = records.candidate(ME, Head.first(genesis, 2), norm=norm).candidate
            return found.replace(delta=descriptor.ref)

        def cut(found):
            return slicer.cut(found, 2, Hold(store.artifacts.holds))

        yield SimpleNamespace(candidate=candidate, cut=cut, screen=slicer.screen, path=store.artifacts.path)


def test_a_false_norm_is_refused_for_the_slice_or_for_the_whole(author):
    candidate = author.candidate()
    slicing = author.cut(candidate)
    for stripe in (0, 1):
        author.screen(slicing, stripe, candidate.norm)

    with refused("wrong_norm", "for stripe 1"):
        author.screen(slicing.replace(squares=slicing.squares[::-1]), 1, candidate.norm)
    with refused("wrong_norm", "its slices have"):
        author.screen(slicing, 0, candidate.norm / 2)


def test_a_nan_is_refused_in_its_own_slice(author):
    candidate = author.candidate(np.float32("nan").tobytes())

    with refused("not_finite"):
        author.screen(author.cut(candidate), 1, candidate.norm)


def test_damage_on_a_disk_is_not_laid_at_the_authors_door(author):
    candidate = author.candidate()
    slicing = author.cut(candidate)
    for file in (author.path(slicing.slices[0]), author.path(candidate.delta.id)):
        file.chmod(0o644)
        file.write_bytes(file.read_bytes()[:-4] + np.float32("nan").tobytes())

    with pytest.raises(FileNotFoundError):
        author.screen(slicing, 0, candidate.norm)
    with pytest.raises(FileNotFoundError):
        author.cut(candidate)
