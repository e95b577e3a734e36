"""How long a node takes to come back: after a power cut, and late in a long run."""

import shutil
import time
from collections.abc import Iterator
from statistics import median

from benchmarks.speed.figures import MB, Row, spread
from benchmarks.speed.rig import Rig, logged_at
from p2pd.core.home import Home
from p2pd.store import shared_memory
from tests import long_chain
from tests.harness import Node, until

REPLAY_MB = 100
REPLAY_ROUNDS = 80  # a lone node's next checkpoint is due at about 90
LONG_ROUNDS = (1000, 100_000)


def replay(rig: Rig) -> Iterator[Row]:
    node, size_bytes = rig.found(window="0.1s").start(), rig.size_bytes(REPLAY_MB)
    learner = rig.learn(node, size_bytes, "--still-s", 0)
    until(lambda: len(node.events("adopted")) > REPLAY_ROUNDS, "rounds")
    node.kill()
    learner.kill()
    shutil.rmtree(shared_memory.folder_of(Home(node.home)))
    last = node.events("adopted")[-1]["round"]
    assert node.start().status()["round"] >= last
    (done,) = node.events("replayed")
    measure = f"Replay of a {size_bytes // MB} MB head after a power cut"
    yield Row(measure, f"{done['rounds']} rounds in {done['took_s']:.1f} s", "", "60 s", done["took_s"] < 60)


def _restart_s(node: Node) -> float:
    node.stop()
    began = time.monotonic()
    node.start(wait=False)
    while node.status() is None:
        time.sleep(0.01)
    return time.monotonic() - began


def _status_s(node: Node) -> float:
    began = time.monotonic()
    node.status()
    return time.monotonic() - began


def _join_s(rig: Rig) -> float:
    joiner = rig.join(listen=[]).start(wait=False)
    took_s = logged_at(joiner, "adopted") - logged_at(joiner, "peer connected")
    joiner.kill()
    return took_s


def long_run(rig: Rig) -> Iterator[Row]:
    node, times, sizes = long_chain.founded(rig.new_cluster()), [], []
    for rounds in LONG_ROUNDS:
        long_chain.extend(node, rounds)
        sizes.append(f"{Home(node.home).ledger_file.stat().st_size / MB:.1f} MB")
        node.start()
        times.append(
            {
                "`status`": [_status_s(node) for _ in range(20 * rig.repeats)],
                "A restart": [_restart_s(node) for _ in range(rig.repeats)],
                "A newcomer's first link to its first head": [_join_s(rig) for _ in range(rig.repeats)],
            }
        )
        node.stop()
    after, before = f"after {LONG_ROUNDS[1]:,} rounds", f"After {LONG_ROUNDS[0]:,}"
    for name in times[0]:
        early, late = ([1000 * seconds for seconds in each[name]] for each in times)
        ratio = median(late) / median(early)
        yield Row(
            f"{name}, {after}",
            f"{spread(late, 'ms', 1)}: {ratio:.2f} times",
            f"{before}: {spread(early, 'ms', 1)}",
        )
    yield Row(f"One trainer's ledger, {after}", sizes[1], f"{before}: {sizes[0]}")
