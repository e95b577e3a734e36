"""Dear work that many tests read, done once even when pytest's workers share those tests out."""

import fcntl
import os
import tempfile
from pathlib import Path


def made_once(tmp_path_factory, name, make):
    """The folder that `make` has filled. A worker that comes later waits for it."""
    shared = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared = shared.parent
    with (shared / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / name).exists():
            make(draft := Path(tempfile.mkdtemp(dir=shared)))
            draft.rename(shared / name)
    return shared / name
