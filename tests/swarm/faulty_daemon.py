"""Starts the real command line with one fault put in.

python -m tests.swarm.faulty_daemon crash:INDEX run --home DIR    SIGKILL at that step of `commit_steps`
python -m tests.swarm.faulty_daemon nan run --home DIR            publish a NaN, past its own screening
python -m tests.swarm.faulty_daemon backwards run --home DIR      publish deltas times -4 and -1000 in turn
python -m tests.swarm.faulty_daemon die_at_cut:before run ...     SIGKILL before, or after, a cut's commit
python -m tests.swarm.faulty_daemon no_history run --home DIR     supply no older heads
python -m tests.swarm.faulty_daemon settle_until_round:N run ...  wait for ever for a rival of an earlier end
"""

import ast
import inspect
import itertools
import os
import signal
import sys
import textwrap
import threading

import numpy as np
from safetensors.numpy import load_file, save_file

from p2pd.store.artifacts import Artifacts, Download
from p2pd.store.ledger import Ledger

WRITERS = (
    Artifacts._add_durable,
    Artifacts._record,
    Artifacts._forget,
    Artifacts._unlink,
    Download.write,
    Ledger.add_candidate,
    Ledger._adopt,
    Ledger.adopt,
)


def commit_steps():
    """Every line of the store's writing code that a round runs, and each function's return (line None)."""
    return [(writer.__code__, line) for writer in WRITERS for line in (*_statements(writer), None)]


def _statements(function):
    """The first line of each statement, without branches that a healthy round never takes."""
    lines, first = inspect.getsourcelines(function)
    (definition,) = ast.parse(textwrap.dedent("".join(lines))).body
    body = definition.body[1:] if ast.get_docstring(definition) else definition.body
    statements = (node for top in body for node in ast.walk(top) if isinstance(node, ast.stmt))
    rare = ("raise ", "self._insert_head(db, ancestor)")
    return sorted(
        first + node.lineno - 1 for node in statements if not lines[node.lineno - 1].strip().startswith(rare)
    )


def crash_at(index):
    code, line = commit_steps()[index]

    def watch(frame, event, _argument):
        if (event, frame.f_lineno) == ("line", line) or (event, line) == ("return", None):
            os.kill(os.getpid(), signal.SIGKILL)
        return watch

    # The store is written from worker threads only.
    threading.settrace(lambda frame, _event, _argument: watch if frame.f_code is code else None)


def send_nan():
    """For the fp32 codec, whose file ends with the last value."""
    from p2pd.daemon.learner import publisher

    sound = publisher.encode_delta

    def spoilt(source, out, *arguments, **options):
        norm = sound(source, out, *arguments, **options)
        with out.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(np.float32("nan").tobytes())
        return norm

    publisher.encode_delta = spoilt


def send_backwards():
    """The smaller factor passes screening, and the larger is refused."""
    from p2pd.daemon.learner import publisher

    sound, factors = publisher.encode_delta, itertools.cycle(np.float32([-4, -1000]))

    def spoilt(source, *arguments, **options):
        factor = next(factors)
        save_file({path: values * factor for path, values in load_file(source).items()}, source)
        return sound(source, *arguments, **options)

    publisher.encode_delta = spoilt


def die_at_cut(moment):
    sound = Ledger.add_candidate

    def fatal(ledger, signed):
        if moment == "after":
            sound(ledger, signed)
        os.kill(os.getpid(), signal.SIGKILL)

    Ledger.add_candidate = fatal


def withhold_history():
    from p2pd.daemon.peers import inbox

    inbox.page_of_heads = lambda *_: ()


def settle_until_round(round_):
    from p2pd.rounds.machine import Machine

    sound = Machine._obstacle

    def unsettled(machine, now, tip):
        state = sound(machine, now, tip)
        return None if state == "finished" and tip.round < int(round_) else state

    Machine._obstacle = unsettled


FAULTS = {
    "crash": lambda index: crash_at(int(index)),
    "nan": send_nan,
    "backwards": send_backwards,
    "die_at_cut": die_at_cut,
    "no_history": withhold_history,
    "settle_until_round": settle_until_round,
}

if __name__ == "__main__":
    from p2pd.cli.main import main

    fault, *arguments = sys.argv.pop(1).split(":")
    FAULTS[fault](*arguments)
    main()
