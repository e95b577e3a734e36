"""A script on one release's `p2pd.attach`, with another release's daemon."""

import json
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.harness import PATIENCE_S
from tests.mixed_releases.support import WINDOW, assert_verified, end_soon, work_of

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("torch_script.py")


def values(file):
    return {name: tensor.tolist() for name, tensor in load_file(file).items()}


def train_on(node, script):
    """Wait until work that the script gave this very daemon is on the chain."""

    def wait(condition, what):
        def met(status):
            assert script.poll() is None, "the script has ended"
            return condition(status)

        return node.wait(met, what)

    cut = wait(lambda status: status["learner"]["state"] == "attached", "the script")["work"]["cut"]
    tip = wait(lambda status: status["work"]["cut"] > cut, "a cut")
    wait(lambda s: s["round"] >= tip["round"] + 2 and s["work"]["merged"] > tip["work"]["merged"], "a merge")


def test_a_script_founds_a_run_and_outlives_a_killed_daemon_and_a_stopped_one(cluster, pair, tmp_path):
    library, daemon = pair
    node = daemon.found(cluster, rounds={"window": WINDOW}).start()
    script = library.take_over(node).spawn(SCRIPT, node.home, tmp_path)
    daemon.take_over(node)
    train_on(node, script)
    for end in (node.kill, node.stop):
        end()
        train_on(node.start(), script)
    count = end_soon(node)

    assert script.wait(PATIENCE_S) == 0, node.log()
    last, heads = node.wait_state("finished"), node.heads()
    assert json.loads((tmp_path / "seen.json").read_text()) == {
        "library": str(library.root / "p2pd/__init__.py"),
        "head": last["head"],
        "round": count,
        "resets": 0,
    }
    assert values(tmp_path / "model.safetensors") == values(node.artifact_file(last["artifact"]))
    assert last["work"]["merged"] == work_of(node, heads)
    assert last["learner"]["last_error"] is None
    assert last["best_eval_loss"] < heads[0]["eval_loss"]
    assert_verified(node, [library])
