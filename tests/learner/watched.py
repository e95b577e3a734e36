"""Real daemons whose built-in learner keeps a journal, and takes faults. Its side is in spy/."""

import json
import os
from pathlib import Path

from tests.harness import environment, until


def plain_environment(**changes):
    """Without what `tame_libraries` has set in this process, which a learner must set for itself."""
    tamed = ("USE_HUB_KERNELS", "OMP_WAIT_POLICY")
    return {name: value for name, value in environment().items() if name not in tamed} | changes


def start_watched(node):
    path = os.pathsep.join([str(Path(__file__).parent / "spy"), environment()["PYTHONPATH"]])
    env = plain_environment(PYTHONPATH=path, WATCHED_HOME=str(node.home))
    node.daemon = node.spawn("-m", "p2pd", "run", "--home", node.home, env=env)
    return node.wait_until_up()


def steps(node, rank=0):
    """The state before each of that rank's steps, over all restarts."""
    file = node.home.with_suffix(".journal")
    entries = map(json.loads, file.read_text().split("\n")[:-1] if file.exists() else ())
    return [entry for entry in entries if entry["rank"] == rank]


def first_step_after(node, pid, rank=0):
    """The first step of the process that took the place of `pid`."""

    def found():
        entries = steps(node, rank)
        last = max(index for index, entry in enumerate(entries) if entry["pid"] == pid)
        return entries[last + 1 :]

    return until(found, "a step after the restart")[0]


def inflict(node, fault, rank=0):
    """`kill`, `memory`, or a number that every trainable value becomes."""
    draft = node.home.with_suffix(".draft")
    draft.write_text(fault)
    draft.rename(node.home.with_suffix(f".fault-{rank}"))
