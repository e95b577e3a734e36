"""Real daemons of unequal speed, with long steps, thin links and scripts that end early."""

import pytest

from tests.harness import PATIENCE_S, finish
from tests.swarm import ordeals

pytestmark = pytest.mark.slow

# It takes a step in each of so many rounds, and then ends in one of the ways that scripts do.
SCRIPT = """
import sys, time, torch, p2pd

model = torch.nn.Linear(1, 1)
swarm = p2pd.attach(model, sys.argv[1])
for _ in range(int(sys.argv[2])):
    model.weight.data += 1
    cuts = swarm.cuts
    swarm.step(work=1)
    while swarm.cuts == cuts:
        time.sleep(0.02)
        swarm.step(work=0)
if sys.argv[3] == "settle":
    swarm.step(work=1)
    swarm.settle()
"""


def warns(node, words):
    return node.wait(lambda status: any(words in line for line in status["warnings"]), words)


@pytest.mark.parametrize(("speed", "slow", "min_peers"), [(400, 2, 3), (50, 1, 1)])
def test_a_fast_node_brings_its_progress_to_the_head(cluster, speed, slow, min_peers):
    nodes, share = ordeals.one_fast_node(cluster, speed=speed, slow=slow, min_peers=min_peers, rounds=6)

    assert 0.9 < share < 1.1
    assert not any(node.events("refused") for node in nodes)
    assert not any(each["capped"] for head in nodes[0].heads() for each in head["candidates"])


def test_a_step_of_many_windows_is_merged_and_its_node_says_that_it_is_late(cluster):
    owner = cluster.found(rounds={"window": "0.2s"}).start()
    (slow,) = cluster.grow(1)
    owner.learn()
    slow.learn("--deaf-s", 3)

    status = warns(slow, "Take smaller steps")
    assert status["late_work"] > status["work"]["lost"] == 0


@pytest.mark.parametrize("limit", ["upload_limit", "download_limit"])
def test_a_thin_link_loses_nobody_any_work_and_its_node_says_why_it_is_late(cluster, limit):
    owner = cluster.found(rounds={"window": "0.3s"}, merge={"momentum": 0.0}).start()
    thin = cluster.join()
    thin.configure(**{limit: "256kbit/s"})
    nodes = [owner, *cluster.grow(1), thin.start()]
    thin.learn("--size", 40_000)
    for node in nodes[:2]:
        node.learn("--size", 40_000)

    def merged_of_thin():
        return sum(thin.peer_id in ordeals.authors(head) for head in owner.heads())

    owner.wait(lambda _: merged_of_thin() >= 3, "work from behind the thin link")
    warns(thin, "late, and counts for less")
    assert [node.status()["work"]["lost"] for node in nodes] == [0, 0, 0]


@pytest.mark.parametrize("ending", ["settle", "exit"])
def test_a_script_that_outlasts_its_only_peer_ends_with_all_its_work_merged(cluster, ending):
    (job := cluster.folder / "job.py").write_text(SCRIPT)
    owner = cluster.found(rounds={"window": "0.3s", "min_peers": 2}).start()
    short = cluster.join()
    short.configure(script=[str(job), str(short.home), "2", ending])
    short.start()

    assert owner.spawn(job, owner.home, 8, "settle").wait(PATIENCE_S) == 0
    work = owner.status()["work"]
    assert (work["cut"], work["merged"]) == (9, 9)
    short.wait(lambda status: status["work"]["merged"] == (3 if ending == "settle" else 2), "its own work")


def test_a_laptop_that_finishes_alone_displaces_nobody_and_every_command_knows_the_join(cluster):
    owner = cluster.found(rounds={"window": "0.2s", "count": 24}).start()
    nodes = owner, laptop = [owner, *cluster.grow(1)]
    fast = owner.learn("--speed", 1000)
    laptop.wait_round(1)
    laptop.stop()
    owner.wait_round(laptop.events("adopted")[-1]["round"] + 4)
    owner.stop()
    fast.kill()
    laptop.start().learn()
    laptop.wait_state("finished")
    lighter = laptop.heads(1)[0]

    owner.start().learn()
    finish(nodes)
    for node in nodes:
        work = node.wait(lambda status: not status["work"]["open"], "all work")["work"]
        assert work["merged"] == work["cut"]
        node.cli("verify")
    (joining,) = (head for head in owner.heads() if head["joined"])
    (branch,) = joining["joined"]
    assert (branch["head"], list(branch["authors"])) == (lighter["head"], [laptop.peer_id])
    assert f"joins {lighter['head'][:8]}" in owner.cli("heads").stdout
    owner.cli("report", cluster.folder / "report.html")
    assert lighter["head"][:8] in (cluster.folder / "report.html").read_text()

    owner.cli("rollback", 24)
    laptop.wait(lambda status: status["epoch"] == 1, "the rollback")
    laptop.cli("verify")
