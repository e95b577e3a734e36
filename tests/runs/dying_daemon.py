"""`python -m tests.runs.dying_daemon POINT run ...`: a daemon killed at one point of changing runs."""

import errno
import os
import signal
import sys

from p2pd.cli.main import main
from p2pd.daemon.runs import changeover
from p2pd.store.database import Database
from p2pd.store.runs import Runs, RunsChange

POINTS = {
    "copying": (Database, "copy_to"),
    "archived": (Runs, "archive"),
    "committing": (RunsChange, "begin_run"),
    "committed": (changeover, "leave_run"),
}


def after(point, call):
    owner, name = POINTS[point]
    real = getattr(owner, name)

    def wrapped(*arguments):
        real(*arguments)
        call()

    setattr(owner, name, wrapped)


def no_room():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


if __name__ == "__main__":
    point = sys.argv.pop(1)
    if point == "full":
        after("copying", no_room)
    elif point == "terminated":
        after("archived", lambda: os.kill(os.getpid(), signal.SIGTERM))
    else:
        after(point, lambda: os.kill(os.getpid(), signal.SIGKILL))
    main()
