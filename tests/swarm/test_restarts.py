"""Learners that the daemon runs, when the run's end moves and when the daemon dies."""

import pytest

from tests.harness import PATIENCE_S, finish, until
from tests.learner.support import TRAIN
from tests.swarm.ordeals import FAULTY
from tests.texts import write_text

pytestmark = pytest.mark.slow

# It runs in the home, and is "evaluating" after the end for as long as that file is there.
LINGERING_SCRIPT = """
import os, sys, time
from tests import scripted_learner

if not os.path.exists("give-up"):
    sys.argv[1:] = ["--home", "."]
    scripted_learner.main()
    print("evaluating", flush=True)
    while os.path.exists("evaluating"):
        time.sleep(0.05)
"""

# Each step adds 1 to the weight. Only its first start trains, so all work comes from that one.
COUNTING_SCRIPT = """
import os, time, torch, p2pd

model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
work = 0 if os.path.exists("started") else 1
open("started", "w").close()
with p2pd.attach(model) as swarm:
    for step in range(10**6):
        model.weight.data += work * (step < 5)
        swarm.step(work=work * (step < 5))
        time.sleep(0.01 * (step >= 5))
"""


def scripted(cluster, script, **tables):
    (file := cluster.folder / "job.py").write_text(script)
    return cluster.found("--script", file, **tables)


def wait_for_exit(node, round_):
    node.wait(
        lambda s: (s["state"], s["round"], s["learner"]["pid"]) == ("finished", round_, None), "the exit"
    )


def wait_evaluating(node, times):
    until(lambda: [e["line"] for e in node.events("learner says")].count("evaluating") == times, "the end")


def test_a_script_starts_again_whenever_the_end_moves(cluster):
    node = scripted(cluster, LINGERING_SCRIPT, rounds={"window": "0.2s", "count": 1})
    (give_up := node.home / "give-up").touch()
    node.start()
    until(lambda: node.events("script ended"), "the script to give up")
    give_up.unlink()
    node.learn().wait(PATIENCE_S)  # another learner takes the run to its end
    wait_for_exit(node, 1)
    assert len(node.events("learner started")) == 1

    (evaluating := node.home / "evaluating").touch()
    node.cli("amend", "--count", 2)  # after the script has exited
    wait_evaluating(node, 1)
    node.cli("amend", "--count", 3)  # while it is evaluating
    evaluating.unlink()
    wait_for_exit(node, 3)

    evaluating.touch()
    node.cli("amend", "--count", 4)
    wait_evaluating(node, 3)
    node.cli("rollback", 3)  # another tip, under the same budget
    evaluating.unlink()
    wait_for_exit(node, 4)
    assert (node.status()["epoch"], len(node.events("learner started"))) == (1, 5)
    assert not node.events("learner failed")


def test_a_raise_before_the_end_restarts_a_script_that_gave_up_and_other_amendments_do_not(cluster):
    node = scripted(cluster, LINGERING_SCRIPT, rounds={"window": "1h", "count": 9})
    (node.home / "give-up").touch()
    node.start().learn()  # which founds the run
    node.wait(lambda status: status["round"] == 0 and node.events("script ended"), "the script to give up")
    node.cli("amend", "--count", 8)
    node.cli("amend", "--min-peers", 2)
    assert len(node.events("learner started")) == 1
    node.cli("amend", "--count", 10)
    until(lambda: len(node.events("script ended")) == 2, "a second start")


def test_the_built_in_learner_goes_on_after_a_raise_in_the_settling_wait_and_at_its_exit(cluster):
    data, rounds = write_text(cluster.folder / "a.txt"), {"window": "0.2s", "count": 1}
    node = cluster.found("--data", data, model={"source": "tiny"}, train=TRAIN, rounds=rounds)
    node.start(launcher=(*FAULTY, "settle_until_round:2"))
    node.wait_round(1)
    node.cli("amend", "--count", 2)
    finish([node])
    assert len(node.events("learner started")) == 1
    node.cli("amend", "--count", 3)
    wait_for_exit(node, 3)
    assert not node.events("learner failed")


def test_a_cut_outlives_its_daemon_and_its_learner(cluster):
    merge = {"codec": "fp32", "momentum": 0.0, "root_ema": 1.0}
    node = scripted(cluster, COUNTING_SCRIPT, rounds={"window": "0.5s"}, merge=merge)
    node.start(wait=False, launcher=(*FAULTY, "die_at_cut:before")).daemon.wait(PATIENCE_S)
    node.start()
    work = node.wait(lambda status: status["work"]["merged"], "the cut to be merged")["work"]

    (candidate,) = node.heads(1)[0]["candidates"]
    assert candidate["norm"] == candidate["work"] == work["cut"] == work["merged"]
    assert [event["rescued"] for event in until(lambda: node.events("cut"))] == [True]
    until(lambda: not list((node.home / "handover").glob("learner-*")), "its files to go")
