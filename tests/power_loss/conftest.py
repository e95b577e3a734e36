import fcntl
import os
import pickle

import pytest

from tests.power_loss.recorded_run import record_run


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    """By node. The first of pytest-xdist's workers to need them makes them for all."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    saved = shared / "power-loss.pickle"
    with saved.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not saved.exists():
            saved.write_bytes(pickle.dumps(record_run(tmp_path_factory.mktemp("run"))))
    return pickle.loads(saved.read_bytes())
