"""Real daemons under real faults, at full size.

    python -m benchmarks.faults [PART ...]

The learners fit a linear model in numpy, so that seven nodes fit a small machine. `partition` needs root,
for its network namespaces. All parts together take about half an hour on two cores.
"""

import argparse
import os
import signal
import tempfile
import time
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path

from p2pd.core.home import Home
from p2pd.rounds.ranking import Ranking
from p2pd.store.store import Store
from tests.harness import Cluster
from tests.namespaces.internet import Internet, obstacle
from tests.swarm import ordeals
from tests.swarm.faulty_daemon import commit_steps


@contextmanager
def new_cluster():
    with tempfile.TemporaryDirectory(prefix="p2pd-faults-") as folder, closing(Cluster(Path(folder))) as made:
        yield made
        for node in made.nodes:
            assert "Traceback" not in node.log(), node.log()[-8000:]


def kills():
    with new_cluster() as cluster:
        victims = ordeals.kill_at_random(cluster, 100)
        rounds = cluster.nodes[0].status()["round"]
    print(f"100 kills {victims} in {rounds} rounds: no adopted head lost, and `verify` passes.")


def commits():
    steps = range(len(commit_steps()))
    with new_cluster() as cluster:
        ordeals.crash_in_commits(cluster, steps)
    print(f"A crash at each of {len(steps)} steps of the store's commits: no adopted head lost.")


def stalls():
    print("One of four nodes is lost half-way through a round, with a window of 5 s.")
    for role in ("proposer", "other"):
        for fault in (signal.SIGKILL, signal.SIGSTOP):
            with new_cluster() as cluster:
                print(f"  {role:<9}{fault.name}: {_stall(cluster, role, fault)}")


def _stall(cluster, role, fault):
    nodes, _ = ordeals.training(cluster, 4, rounds={"window": "5s"})
    before = nodes[0].wait_round(nodes[0].status()["round"] + 2)["round"]
    with Store(Home(nodes[0].home)) as store:
        order = Ranking(store.find_head()).first(len(nodes))
    victim = next(node for node in nodes if node.peer_id == order[0 if role == "proposer" else -1])
    witness = next(node for node in nodes if node is not victim)
    time.sleep(2.5)
    timing = witness.status()["timing"]
    victim.daemon.send_signal(fault)
    witness.wait_round(before + 5)
    times = [head["adopted_at"] for head in witness.heads()[before - 1 : before + 6]]
    usual, hit, *later = (after - earlier for earlier, after in pairwise(times))
    allowed = timing["grace_s"] + timing["takeover_s"]
    return (
        f"a round took {usual:.2f} s; that one {hit - usual:+.2f} s (grace and takeover: {allowed:.2f} s);"
        f" the next four at most {max(later) - usual:+.2f} s"
    )


def partition():
    if why := obstacle():
        print(f"Not run: the partition {why}.")
        return
    for rounds_apart in (3, 12):
        with Internet() as internet, new_cluster() as cluster:
            *_, healed_s = ordeals.partition(internet, cluster, window_s=10, rounds_apart=rounds_apart)
        print(f"A 2|3 partition of {rounds_apart} windows of 10 s heals in {healed_s:.1f} s.")


def harm():
    print("Held-out loss after 15 rounds. It starts at 12.35, and noise puts its floor at 1.")
    flipped = [("--delta-times", -4)] * 2
    inflated = [("--delta-times", 1000, "--work-times", 1000)] * 2
    cases = [
        ("five sound peers alone", [], {}),
        ("and two that send NaN", ["nan"] * 2, {}),
        ("and two with 1000-fold deltas", [("--delta-times", 1000)] * 2, {}),
        ("and two with 1000-fold work", [("--work-times", 1000)] * 2, {}),
        ("and two with both", inflated, {}),
        ("the same with max_weight = 2", inflated, {"max_weight": 2}),
        ("and two with deltas times -4", flipped, {}),
        ("the same with trim = 0.3", flipped, {"trim": 0.3}),
        ("and one honest, ten times faster", [("--step-s", 0.004)], {}),
    ]
    for title, harms, settings in cases:
        with new_cluster() as cluster:
            good, _, (_, loss) = ordeals.with_harm(cluster, harms, rounds=15, **settings)
            reasons = sorted({event["reason"] for node in good for event in node.events("refused")})
            work = {}
            for candidate in (each for head in good[0].heads() for each in head["candidates"]):
                work[candidate["peer_id"]] = work.get(candidate["peer_id"], 0) + candidate["work"]
        spread = max(work.values()) / min(work.values())
        print(
            f"  {title:<34}{loss:10.4g}"
            f"  {len(work)} authors, most work {spread:.1f} times the least; refused: {reasons}"
        )


def unequal():
    print("Three nodes with min_peers = 3 and a window of 1 s, for 20 rounds.")
    for speed in (1, 400):
        with new_cluster() as cluster:
            nodes, share = ordeals.one_fast_node(cluster, speed=speed, slow=2, min_peers=3, rounds=20)
            times = [head["adopted_at"] for head in nodes[0].heads()[2:]]
        round_s = (times[-1] - times[0]) / (len(times) - 1)
        print(f"  one {speed} times as fast: {share:.1%} of its progress kept; rounds of {round_s:.2f} s")


def levels():
    print("One of three daemons, with a 400 kB model and a window of 50 ms.")
    with new_cluster() as cluster:
        nodes, _ = ordeals.training(cluster, 3, "--size", 100_000, rounds={"window": "50ms"})
        node, process = nodes[0], Path("/proc", str(nodes[0].daemon.pid))
        for round_ in range(50, 1001, 50):
            used = node.wait_round(round_)["disk"]["used_bytes"]
            if round_ % 250 == 0 or round_ == 100:
                private_kb = int((process / "status").read_text().partition("RssAnon:")[2].split()[0])
                print(
                    f"  round {round_:>4}: {private_kb / 1000:.1f} MB private,"
                    f" {len(list((process / 'fd').iterdir()))} open files, {used / 1e6:.1f} MB of artifacts,"
                    f" {Home(node.home).ledger_file.stat().st_size / 1e6:.1f} MB of ledger"
                )


PARTS = {part.__name__: part for part in (kills, commits, stalls, partition, harm, unequal, levels)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}; choose from {', '.join(PARTS)}")
    for name in names:
        PARTS[name]()
        print(f"  (load {os.getloadavg()[0]:.1f})", flush=True)


if __name__ == "__main__":
    main()
