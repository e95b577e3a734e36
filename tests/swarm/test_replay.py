"""Heads that are not synced: they live in shared memory, and come back from a checkpoint and candidates."""

import json
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from p2pd.core.home import Home
from p2pd.store import shared_memory
from p2pd.store.store import Store
from tests.harness import PATIENCE_S, until
from tests.swarm import ordeals
from tests.swarm.test_disk import rot

pytestmark = pytest.mark.slow

SIZE = ("--size", 100_000)


def memory_of(node):
    return shared_memory.folder_of(Home(node.home))


def durable(node):
    """The rounds whose weights are synced."""
    with Store(Home(node.home)) as store:
        heads = (entry.signed.head for entry in store.ledger.chain())
        return [head.round for head in heads if store.artifacts.is_durable(head.weights.id)]


def head_at(node, name):
    with Store(Home(node.home)) as store:
        return store.find_head(str(name))


def train_for(node, rounds):
    """And then be idle, on a tip that is no checkpoint."""
    assert node.learn(*SIZE, "--rounds", rounds).wait(PATIENCE_S) == 0
    return node.wait(lambda status: status["learner"]["state"] == "none", "the learner to go")


def lose_power(node):
    node.kill()
    shutil.rmtree(memory_of(node))
    return head_at(node, "tip").head


def artifact_of(node, name):
    (artifact,) = json.loads(node.cli("inspect", name, "--json").stdout)["artifacts"]
    return artifact["id"]


@pytest.fixture
def node(cluster):
    return cluster.found(rounds={"window": "0.1s"}).start()


def test_a_restart_replays_to_the_same_head_and_commands_reach_it_meanwhile(node):
    train_for(node, 8)
    heads = node.heads()
    assert all(head["held"] for head in heads)
    assert [artifact_of(node, 3), artifact_of(node, "tip")] == [
        heads[3]["artifact"],
        node.status()["artifact"],
    ]

    tip = lose_power(node)
    assert durable(node) == [0]
    assert artifact_of(node, "tip") == tip.weights.id
    assert json.loads(node.cli("verify", "--json").stdout)["recomputed"] == tip.round
    node.cli("pin", 4)

    node.start()
    assert node.events("replayed")[0]["rounds"] == tip.round
    assert node.status()["head"] == tip.id
    assert node.artifact_file(tip.weights.id).stat().st_size == tip.weights.length
    until(lambda: durable(node) == [0, 4], "the pinned head to be synced")
    train_for(node, 2)
    node.stop()
    assert durable(node)[-1] == head_at(node, "tip").head.round
    assert not memory_of(node).exists()
    assert not any(path.is_symlink() for path in (node.home / "store/artifacts").iterdir())


@pytest.mark.parametrize("daemon", ["up", "down"])
def test_a_rollback_to_a_head_that_is_no_checkpoint_survives_a_power_cut(node, daemon):
    train_for(node, 8)
    target = head_at(node, 3).head
    if daemon == "down":
        lose_power(node)
    node.cli("rollback", 3)
    if daemon == "up":
        lose_power(node)

    node.cli("verify")
    status = node.start().status()
    assert (status["epoch"], status["artifact"]) == (1, target.weights.id)


def test_a_damaged_candidate_falls_back_to_the_head_before_it_and_says_so(node):
    train_for(node, 8)
    lose_power(node)
    rot(node.artifact_file(head_at(node, 5).candidates[0].candidate.delta.id))
    assert node.cli("verify", check=False).returncode == 1

    node.start()
    assert node.events("fell back")[0]["round"] == 4
    until(lambda: node.events("damaged on disk"), "the damage to be named")
    train_for(node, 2)
    node.cli("verify")


def test_a_damaged_checkpoint_falls_back_to_the_one_before(cluster):
    node = cluster.found(rounds={"window": "0.05s"}, merge={"codec": "bf16"}).start()
    learner = node.learn(*SIZE)
    until(lambda: node.status()["round"] and len(durable(node)) > 1, "a checkpoint")
    learner.kill()
    tip = lose_power(node)
    checkpoint = durable(node)[-1]
    rot(node.artifact_file(head_at(node, checkpoint).head.weights.id))

    node.start().wait(lambda status: status["state"] == "serving", "its tip")
    assert node.status()["head"] == tip.id
    assert artifact_of(node, "tip") == tip.weights.id
    until(lambda: node.events("damaged on disk"), "the damage to be named")
    assert not node.events("fell back")


def test_only_the_homes_group_gets_into_shared_memory_and_a_restart_clears_it(node):
    train_for(node, 3)
    folder = memory_of(node)
    assert stat.S_IMODE(folder.stat().st_mode) & 0o027 == 0
    assert node.artifact_file(node.status()["artifact"]).resolve().is_relative_to(folder)
    node.kill()
    litter = [folder / "working/half-written", folder / "handover/learner-half-written"]
    for path in litter:
        path.write_bytes(b"x")

    node.start()
    assert not any(path.exists() for path in litter)


def test_what_a_killed_daemon_left_goes_once_its_home_has(cluster, node):
    folder = memory_of(node)
    node.kill()
    assert folder.exists()
    shutil.rmtree(node.home)

    cluster.found().start()
    until(lambda: not folder.exists(), "its removal")  # another test's daemon may be at it


def with_own_shared_memory(size):
    """A prefix that gives a process a /dev/shm that no other sees, as a container does."""
    prefix = (
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o size={size} shm /dev/shm && exec "$@"',
        "-",
    )
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs the privilege to mount a small file system")
    return prefix


@pytest.mark.parametrize("size", ["1m", "64m"], ids=["too small", "unseen by the learner"])
def test_files_serve_where_shared_memory_cannot(cluster, size):
    node = cluster.found(rounds={"window": "0.1s"}, prefix=with_own_shared_memory(size)).start()
    node.prefix = ()
    status = train_for(node, 6)

    in_memory = node.artifact_file(status["artifact"]).readlink().is_relative_to(shared_memory.ROOT)
    assert (in_memory, durable(node), status["warnings"]) == (size == "64m", [0], [])
    assert artifact_of(node, 3) == node.heads()[3]["artifact"]


def test_training_goes_on_when_shared_memory_fills_up(cluster):
    node = cluster.found(rounds={"window": "0.1s"}, prefix=with_own_shared_memory("16m")).start()
    node.prefix = ("nsenter", f"--target={node.daemon.pid}", "--mount")
    node.learn(*SIZE)
    node.wait_round(3)

    def fill():
        filler = Path(f"/proc/{node.daemon.pid}/root/dev/shm/filler")
        with filler.open("ab", buffering=0) as file, pytest.raises(OSError, match="space"):
            while True:
                file.write(bytes(1 << 16))
        return True

    goal = fill() and node.status()["round"] + 8
    node.wait(lambda status: fill() and status["round"] >= goal, "rounds without shared memory")
    assert len(node.events("started")) == 1
    node.cli("verify")


def test_a_lone_node_goes_on_when_its_shared_memory_is_emptied_under_it(node):
    before = train_for(node, 5)
    shutil.rmtree(memory_of(node))
    node.learn(*SIZE)

    node.wait_round(before["round"] + 3)
    assert node.events("mended") and len(node.events("started")) == 1
    assert node.heads()[before["round"]]["head"] == before["head"]
    node.cli("verify")


def test_a_joiner_gets_a_tip_that_moves_on_while_it_fetches(cluster, node):
    node.learn(*SIZE)
    node.wait_round(6)
    joiner = cluster.join()
    joiner.configure(download_limit="500kB/s")
    joiner.start().wait(lambda status: status["round"], "a head")

    assert node.status()["round"] > joiner.events("adopted")[0]["round"] + 4
    ordeals.end_soon([node, joiner])
    joiner.cli("verify")
