"""`python -m p2pd.learner --home DIR`: the built-in learner, as the daemon starts it."""

import argparse
import os
import sys
import traceback
from pathlib import Path

from p2pd.control.wire import error_line
from p2pd.core.home import Home
from p2pd.core.startup import importing
from p2pd.core.training_packages import require_training_packages
from p2pd.learner.builtin.process import expected_failure, start_parent_watchdog
from p2pd.learner.libraries import tame_libraries


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m p2pd.learner", description="p2pd's built-in learner.")
    parser.add_argument("--home", type=Path)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--rendezvous", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    start_parent_watchdog()  # before anything slow is imported
    verdict = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints belongs in the log
    tame_libraries()
    try:
        require_training_packages()
        with importing():
            from p2pd.learner.builtin import launch

        home = Home.locate(arguments.home)
        if arguments.rank is None:
            launch.run_learner(home)
        else:
            launch.run_rank(home, arguments.rank, arguments.rendezvous)
    except Exception as error:  # noqa: BLE001 - a bug keeps its traceback
        if (failure := expected_failure(error)) is None:
            traceback.print_exc()
            return 1
        os.write(verdict, error_line(failure))
        return failure.exit_code
    return 0


if __name__ == "__main__":
    exit_code = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)  # an orderly exit can wait for ever on a collective that a dead rank never joins
