"""Real daemons around a hub, each of which knows only the hub."""

import json
import signal
import time

import pytest

from tests.harness import finish, until
from tests.swarm import ordeals
from tests.texts import write_text
from tests.watching.support import refused_port, scalars

pytestmark = pytest.mark.slow


def star(cluster, names, **tables):
    hub = cluster.found(**tables)
    hub.configure(relay=False)  # or the trainers would be neighbours through it
    hub.start().learn("--rounds", 0).wait()
    nodes = [cluster.join("--name", name) for name in names]
    for node in nodes:
        node.configure(listen=[])
        node.start(wait=False)
    return hub, [node.wait_until_up() for node in nodes]


def entry(node, name):
    return next((peer for peer in node.peers() if peer["name"] == name), {})


def until_entry(node, name, **wanted):
    def found():
        peer = entry(node, name)
        return wanted.items() <= peer.items() and peer

    return until(found, f"{name} to be {wanted}")


def test_trainers_see_each_other_through_a_hub_and_one_that_dies_stays_listed(cluster):
    hub, (near, far) = star(cluster, ["near", "far"], rounds={"window": "0.5s"})
    near.configure(telemetry=False)
    near.daemon.send_signal(signal.SIGHUP)
    until(lambda: near.events("reloaded"), "the reload")
    near.learn("--card", "A100"), far.learn("--card", "H100")

    until(lambda: entry(near, "far").get("work_per_s"), "the speed of one that is no neighbour")
    seen = until_entry(near, "far", state="training", connected=False)
    assert (seen["loss"] > 0, seen["training"], seen["devices"][0]["name"]) == (True, True, "H100")
    until(lambda: entry(hub, "near").get("work"), "work without telemetry")
    assert [entry(hub, "near")[field] for field in ("work_per_s", "loss", "devices")] == [None, None, ()]

    far.configure(colour="red")
    far.daemon.send_signal(signal.SIGHUP)
    for node in (hub, near):
        until(lambda node=node: "settings" in entry(node, "far")["warnings"], "its warning")

    far.kill()
    for node in (hub, near):
        assert until_entry(node, "far", state="gone", training=False)["last_seen_s"] > 0
    hub.stop()
    hub.start()
    assert until_entry(hub, "far", state="gone")["work_per_s"] > 0
    # The other one is gone too, until it has dialled the hub again.
    until(lambda: "1 gone (far)" in hub.cli("status").stdout, "only the dead one to be gone")


@pytest.mark.long
def test_the_hub_is_told_of_a_learner_that_fails_before_its_first_candidate(cluster):
    hub, (node,) = star(cluster, ["broken"])
    node.stop()
    node.configure(script=["false"])
    node.start()
    until_entry(hub, "broken", warnings=("learner_failed",))
    assert "Its learner has failed." in hub.cli("peers", "broken").stdout


@pytest.mark.long
def test_on_the_hub_speeds_the_time_left_and_a_death(cluster):
    """It asserts on times, so it wants a machine that is not overloaded."""
    hub, nodes = star(cluster, "abc", rounds={"window": "4s", "work": "20k", "min_peers": 2})
    for speed, node in enumerate(nodes, 1):
        node.learn("--speed", speed, "--step-s", 0.2)
    guesses = []
    while (status := hub.status())["progress"] < 1:
        if status["progress"] >= 0.2:
            guesses.append((time.monotonic(), status["eta_s"]))
        time.sleep(0.5)
    end = time.monotonic()
    # Whether a run takes one round more can hang on a single step.
    round_s = hub.heads(1)[0]["clock_s"] / status["round"]
    errors = [(end - at, abs(eta_s / (end - at) - 1)) for at, eta_s in guesses]
    worst = {rounds: max(error for left_s, error in errors if left_s > rounds * round_s) for rounds in (5, 1)}
    print(f"of {status['round']} rounds, the worst error in the time left before the last few: {worst}")
    assert worst[5] < 0.2
    speeds = [entry(hub, name)["work_per_s"] for name in "abc"]
    assert speeds == pytest.approx([40, 80, 120], rel=0.25)

    hub.cli("amend", "--work", "10M")
    for node in nodes:
        node.learn()
    ordeals.until_all_contribute([hub], nodes)
    nodes[0].kill()
    killed_in = hub.status()["round"]
    until_entry(hub, "a", state="gone")
    print(f"killed in round {killed_in}, and gone in round {hub.status()['round']}")
    print(hub.cli("peers").stdout)
    assert hub.status()["round"] <= killed_in + 3


@pytest.mark.long
def test_the_hub_names_the_trainer_that_the_others_wait_for(cluster):
    hub, nodes = star(cluster, ["slow", "b", "c"], rounds={"window": "1s"})
    nodes[0].learn("--deaf-s", 0.7), nodes[1].learn(), nodes[2].learn()
    # On a busy machine another may truly be the last for a few rounds.
    status = hub.wait(lambda status: (status["held_up_by"] or {}).get("name") == "slow", "the hold-up")
    assert status["held_up_by"]["cause"] == "late"


@pytest.mark.long
def test_an_amended_rate_shows_at_one_round_for_every_trainer_in_every_nodes_tensorboard(cluster, tmp_path):
    train = {"learning_rate": 0.004, "decay": "none", "warmup_rounds": 0, "warmup_steps": 0}
    tables = {"model": {"source": "tiny"}, "train": train | {"sequence_length": 32}}
    one, other, held_out = (write_text(tmp_path / f"{part}.txt", part) for part in range(3))
    rounds = {"window": "1.5s", "count": 14, "min_peers": 2}
    owner = cluster.found("--name", "lab", "--data", one, "--eval-data", held_out, rounds=rounds, **tables)
    owner.configure(tensorboard=True)
    nodes = [owner.start(), cluster.join("--name", "cloud", "--data", other), cluster.join("--name", "hub")]
    for node in nodes[1:]:
        node.configure(tensorboard=True)
        node.start()
    owner.wait_round(5)
    owner.cli("amend", "--learning-rate", "0.001")
    finish(nodes)

    def rates(node):
        found = next(iter(scalars(node.home / "tensorboard").values()), {})
        is_whole = 14 in dict(found.get("train/learning_rate", ()))
        return is_whole and [points for tag, points in found.items() if "learning_rate" in tag]

    (last_old,) = {node.events("learning rate")[0]["from_round"] for node in nodes[:2]}
    print(f"the last round at the old rate is {last_old}")
    expected = [(n, pytest.approx(0.004 if n <= last_old else 0.001)) for n in range(1, 15)]
    assert last_old < 14
    for node in nodes:
        assert until(lambda node=node: rates(node)) == [expected] * 3, "the swarm's, and each trainer's"


@pytest.mark.long
def test_a_real_learners_rate_reaches_tensorboard_while_another_tracker_is_down(cluster, tmp_path):
    train = {"learning_rate": 0.004, "decay": "none", "warmup_rounds": 0, "warmup_steps": 0}
    tables = {"model": {"source": "tiny"}, "train": train | {"sequence_length": 32}}
    text = write_text(tmp_path / "text.txt")
    node = cluster.found("--data", text, "--eval-data", text, rounds={"window": "1s", "count": 4}, **tables)
    with refused_port() as port:
        node.configure(tensorboard=True, mlflow=f"http://127.0.0.1:{port}")
        hub = node.start() and cluster.join().start()
        finish([node, hub])
        node.wait(lambda status: "do not reach `mlflow`" in str(status["warnings"]), "the warning")

    def curves():
        found = next(iter(scalars(node.home / "tensorboard").values()), {})
        return found if 4 in dict(found.get("eval/loss", ())) else None

    assert until(curves)["train/learning_rate"] == [(n, pytest.approx(0.004)) for n in (1, 2, 3, 4)]
    (peer,) = json.loads(hub.cli("peers", "--json").stdout)
    assert ([each["device"] for each in peer["devices"]], peer["learning_rate"]) == (["cpu"], 0.004)

    node.configure(mlflow=(tmp_path / "mlruns").as_uri())
    node.daemon.send_signal(signal.SIGHUP)
    until(lambda: list(tmp_path.glob("mlruns/*/*/metrics/train/learning_rate")), "the rounds that waited")
    assert "mlflow" not in str(node.status()["warnings"])
    assert node.cli("chat", "--head", "best", "--max-tokens", 8, input="The ").stdout.endswith("\n")
    node.stop()
