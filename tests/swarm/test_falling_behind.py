"""A node that comes back far behind, while its history has a gap."""

import pytest

from p2pd.core.home import Home
from p2pd.store.store import Store
from tests.harness import until
from tests.swarm import ordeals

pytestmark = pytest.mark.slow


def test_a_node_50_rounds_behind_keeps_its_best_head_and_its_merged_work(cluster):
    (owner, node), learners = ordeals.training(cluster, 2, "--step-s", 0.01, rounds={"window": "0.1s"})
    learners[1].kill()
    # Once a head has come without its work, no reorg can take that work off the chain.
    node.wait_round(
        node.wait(lambda s: s["learner"]["state"] == "none" and not s["work"]["open"])["round"] + 4
    )
    node.stop()
    with Store(Home(node.home)) as store:
        best, merged = store.ledger.tip().signed.head, store.ledger.own_work()[1]
        store.ledger.set_eval_loss(best.id, 1.0)
    assert merged > 0
    node.configure(disk_budget="1kB")  # so that only what is needed stays
    owner.wait_round(best.round + 50)
    owner.stop()
    owner.start(launcher=(*ordeals.FAULTY, "no_history"))

    def keeps_all(status):
        assert (status["best_round"], status["work"]["merged"]) == (best.round, merged)
        assert node.artifact_file(best.weights.id).exists()
        return True

    def rounds():
        return [head["round"] for head in node.heads()]

    node.start().wait(
        lambda status: keeps_all(status) and status["round"] > best.round + 60, "its peer's tip"
    )
    learners[0].kill()
    until(lambda: node.status()["head"] == owner.status()["head"], "the last head")
    assert best.round in rounds() and best.round + 5 not in rounds()
    node.cli("verify")

    owner.stop()
    owner.start()
    node.wait(
        lambda s: keeps_all(s) and rounds() == list(range(s["round"] + 1)), "the history that it missed"
    )
    node.cli("verify")
