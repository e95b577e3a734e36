"""A cut's way through a real daemon, with the test as the learner wherever the order of things matters."""

import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from p2pd.control.client import Client
from p2pd.control.learner_messages import NOTE_SUFFIX, Cut, CutNote, Orders, Reset
from tests import scripted_learner
from tests.harness import PATIENCE_S, until
from tests.swarm.ordeals import FAULTY

pytestmark = pytest.mark.slow

SIZE = 256
DELTA = np.random.default_rng(0).standard_normal(SIZE)

COUNTING_SCRIPT = """
import sys, time, torch, p2pd

model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
steps = 0
with p2pd.attach(model, home=sys.argv[1]) as swarm:
    while swarm.cuts < 3:
        model.weight.data += 1
        steps += 1
        swarm.step(work=1)
        time.sleep(0.01)
    open(sys.argv[2], "w").write(str(steps))
    while True:  # only a node with a learner proposes
        swarm.step(work=0)
        time.sleep(0.05)
"""


class ManualLearner:
    def __init__(self, node):
        self.client = Client(node.home)
        self.description, self.orders = scripted_learner.join(self.client, SIZE)
        self.sequence = 0

    def wait(self, condition):
        while not condition(self.orders):
            self.orders = self.client.receive(Orders, PATIENCE_S)
        return self.orders

    def send_cut(self, order=None):
        file = scripted_learner.hand_over(self.description, DELTA)
        self.client.send(Cut(file=file, sequence=self.sequence, start=self.orders.tip, work=10, order=order))
        self.sequence += 1

    def cut(self, order=None):
        """Returns once the daemon has acknowledged it."""
        self.send_cut(order)
        self.wait(lambda orders: orders.committed == self.sequence)

    def close(self):
        self.client.close()


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_daemon_that_dies_around_a_cuts_commit_costs_no_step_and_counts_none_twice(
    cluster, tmp_path, moment
):
    node = cluster.found(rounds={"window": "0.5s"}, merge={"codec": "fp32", "momentum": 0.0, "root_ema": 1.0})
    node.start(launcher=(*FAULTY, f"die_at_cut:{moment}"))
    file = tmp_path / "steps"
    node.spawn("-c", COUNTING_SCRIPT, node.home, file)
    node.daemon.wait(PATIENCE_S)
    node.start()
    steps = int(until(lambda: file.exists() and file.read_text(), "the script's last step"))

    until(lambda: len(node.events("cut")) == (3 if moment == "before" else 2), "the last cut")
    work = node.wait(lambda status: not status["work"]["open"], "the last cut to be merged")["work"]
    assert work == {"cut": steps, "merged": steps, "open": 0, "lost": 0}
    # Each step added 1 to the weight, so a cut has the right tensor if its norm is its work.
    cuts = [each for head in node.heads() for each in head["candidates"]]
    assert [each["norm"] for each in cuts] == pytest.approx([each["work"] for each in cuts], rel=1e-3)


def test_of_the_cuts_that_a_learner_leaves_unsent_the_whole_ones_are_published(cluster):
    node = cluster.found(rounds={"window": "1h"}).start()
    with closing(ManualLearner(node)) as learner:
        folder, files = Path(learner.description.handover_folder), []
        for sequence in range(6):
            name = scripted_learner.hand_over(learner.description, DELTA)
            cut = Cut(file=name, sequence=sequence, start=learner.orders.tip, work=1 << sequence)
            files.append((folder / name, folder / f"{name}{NOTE_SUFFIX}"))
            files[-1][1].write_text(CutNote(attach_id="0" * 16, cut=cut).model_dump_json())
        os.truncate(files[0][0], 100)
        os.truncate(files[1][1], 100)
        os.utime(files[2][0], (1, 1))  # from before a power cut
        files[3][0].unlink()
    until(lambda: not list(folder.glob("scripted-*")), "the folder to be emptied")
    status = node.status()
    assert status["work"]["cut"] == 16 + 32
    assert "A cut of work 1 that was left behind could not be published" in status["learner"]["last_error"]


def test_a_stopping_daemon_does_not_take_an_earlier_cut_for_the_last(cluster):
    node = cluster.found(rounds={"window": "0.3s"}).start()
    with closing(ManualLearner(node)) as learner:
        earlier = learner.wait(lambda orders: orders.cuts > 0).cuts
        node.daemon.terminate()
        last = learner.wait(lambda orders: orders.paused).cuts
        learner.cut(order=earlier)
        for _ in range(50):  # more than a daemon that was leaving would live to answer
            assert node.status()
        learner.send_cut(order=last)
        assert node.daemon.wait(PATIENCE_S) == 0
    assert len(node.events("cut")) == 2
    assert not node.events("leaving without handing over the last work")


def test_the_residual_is_carried_until_work_is_dropped(cluster):
    node = cluster.found(rounds={"window": "0.3s"}, merge={"codec": "int4"}).start()

    def norm_of_next_cut():
        round_ = learner.orders.tip.round
        learner.cut()
        learner.wait(lambda orders: orders.tip.round > round_)
        return node.heads(1)[0]["candidates"][0]["norm"]

    with closing(ManualLearner(node)) as learner:
        fresh, carrying = norm_of_next_cut(), norm_of_next_cut()
        learner.client.send(Reset(work=1))
        assert norm_of_next_cut() == fresh != carrying


def test_a_hand_over_folder_that_cannot_be_emptied_does_not_keep_the_seat_taken(cluster):
    node = cluster.found(rounds={"window": "1h"}).start()
    with closing(ManualLearner(node)) as learner:
        folder = node.home / learner.description.handover_folder
        moved = folder.rename(folder.with_name("moved"))
    until(lambda: node.events("hand-over folder not emptied"), "a warning")
    moved.rename(folder)

    with closing(ManualLearner(node)) as learner:
        learner.cut()
    assert node.status()["work"]["cut"] == 10
