"""The built-in learner going wrong under a real daemon."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from safetensors.torch import load_file

from p2pd.core.errors import UsageError
from p2pd.core.home import Home
from p2pd.learner.builtin.launch import run_learner
from p2pd.learner.builtin.plan import SHARDS_A_BASE
from p2pd.store.store import Store
from tests.harness import alive, until
from tests.learner.support import TRAIN
from tests.learner.watched import first_step_after, inflict, plain_environment, start_watched, steps
from tests.texts import write_text

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
# Dropout makes every step draw from the RNG.
RUN = {"model": {"source": "tiny"}, "adapter": {"rank": 2, "dropout": 0.1}, "train": TRAIN}


def training_node(cluster, devices):
    node = cluster.found("--data", write_text(cluster.folder / "a.txt"), "--devices", devices, **RUN)
    node.configure(shard=SHARDS_A_BASE)
    start_watched(node).wait_round(1)
    until((Home(node.home).learner_folder / "rank-0.pt").exists, "the first saved state")
    return node


def wait_error(node, words):
    return node.wait(lambda status: words in (status["learner"]["last_error"] or ""), words)


def wait_two_rounds(node):
    node.wait_round(node.status()["round"] + 2)


def tip_values(node):
    with Store(Home(node.home)) as store:
        return load_file(store.head_files().weights).values()


def kill_and_expect_resuming(node, victim, ranks, words):
    pids = [steps(node, rank)[-1]["pid"] for rank in range(ranks)]
    inflict(node, "kill", victim)
    wait_error(node, words)
    until(lambda: not any(map(alive, pids)), "every rank to end")
    # Nobody else trains, so the tip is one of these while the learner starts again.
    tips = set()

    def restarted(_status):
        tips.add(sum(float(value.double().sum()) for value in tip_values(node)))
        return steps(node)[-1]["pid"] != pids[0]

    node.wait(restarted, "the restart")
    firsts = [first_step_after(node, pid, rank) for rank, pid in enumerate(pids)]
    assert any(sum(first["sum"] for first in firsts) == pytest.approx(tip, abs=1e-9) for tip in tips)
    for rank, first in enumerate(firsts):
        # It goes on from a step that the old process had reached, with that step's batch and RNG.
        old = {each["warm_steps"]: each for each in steps(node, rank) if each["pid"] == pids[rank]}
        assert first["warm_steps"] > 0
        assert [first[name] for name in ("batch", "rng")] == [
            old[first["warm_steps"]][name] for name in ("batch", "rng")
        ]
    wait_two_rounds(node)


def test_one_rank_survives_a_crash_spoilt_weights_and_a_lack_of_memory(cluster):
    node = training_node(cluster, "cpu")
    kill_and_expect_resuming(node, 0, 1, "was killed")

    pid = node.status()["learner"]["pid"]
    for resets, value in enumerate(("nan", "1e30"), 1):  # the second is finite, but its gradient is not
        inflict(node, value)
        until(lambda resets=resets: len(node.events("learner reset")) == resets, "the reset")
        wait_two_rounds(node)
    assert "non-finite" in node.status()["learner"]["last_error"]
    assert node.status()["learner"]["pid"] == pid
    assert sum(each["warm_steps"] == 0 for each in steps(node) if each["pid"] == pid) == 2
    assert max(candidate["norm"] for head in node.heads() for candidate in head["candidates"]) < 1000
    assert all(value.abs().max() < 1000 for value in tip_values(node))

    inflict(node, "memory")
    wait_error(node, "out of memory")
    assert "The learner ran out of memory. Lower `batch_size` in node.toml" in node.cli("status").stdout


@pytest.mark.long
def test_a_dead_rank_restarts_the_group_from_the_tip(cluster):
    node = training_node(cluster, "cpu,cpu")
    kill_and_expect_resuming(node, 1, 2, "Rank 1 of 2 was killed")
    pids = [steps(node, rank)[-1]["pid"] for rank in range(2)]
    inflict(node, "memory", rank=1)
    wait_error(node, "out of memory")
    until(lambda: not any(map(alive, pids)), "every rank to end")


def refused(node, **environment):
    """The daemon's one message, as it exits with the code of a wrong configuration."""
    done = node.cli("run", check=False, env=plain_environment(**environment))
    assert done.returncode == 2, done.stderr
    message, remedy = (line for line in done.stderr.splitlines() if not line.startswith("{"))
    assert "learner says" not in done.stdout + done.stderr
    return f"{message} {remedy}"


def test_data_and_devices_are_checked_before_the_model_is_read(new_daemon, tmp_path):
    data = tmp_path / "a.txt"

    def refusal(device):
        daemon = new_daemon({"model": {}}, data=str(data), devices=[device], model_source="./no-model")
        with pytest.raises(UsageError) as raised:  # on which a daemon stops, as the next test shows
            run_learner(daemon.home)
        return str(raised.value)

    write_text(data)
    assert "There is no cuda:99" in refusal("cuda:99")
    data.write_text("\n")
    assert "a.txt is empty: it holds no text. Name text, JSON Lines" in refusal("cpu")
    data.unlink()
    assert "a.txt: No such file" in refusal("cpu")


class EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET


def test_an_unknown_model_stops_the_daemon_with_one_message(cluster):
    node = cluster.found(model={"source": "nobody/nothing"})
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        message = refused(node, HF_ENDPOINT=address, HF_HOME=str(cluster.folder / "hub"), HF_HUB_OFFLINE="0")
        hub.shutdown()
    assert "`nobody/nothing`" in message
    assert "Name another `model_source` in node.toml" in message
