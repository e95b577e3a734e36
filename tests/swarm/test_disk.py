"""Disks that rot and fill up."""

import json
import os
import signal
import subprocess

import pytest

from tests.harness import finish, until
from tests.swarm import ordeals

pytestmark = pytest.mark.slow

THREE_CHUNKS = ("--size", 700_000)


def rot(path):
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        byte = file.read(1)
        file.seek(-100, os.SEEK_END)
        file.write(bytes([byte[0] ^ 1]))


def test_a_damaged_artifact_is_found_never_served_and_got_again(cluster):
    nodes, _ = ordeals.training(cluster, 2, *THREE_CHUNKS, rounds={"window": "0.3s"})
    owner, other = nodes
    last = ordeals.end_soon(nodes)
    tip, first = last["artifact"], owner.heads()[0]["artifact"]
    sound = {each: owner.artifact_file(each).read_bytes() for each in (tip, first)}

    def mended(artifact):
        path = owner.artifact_file(artifact)
        return len(owner.events("mended")) == len(done) + 1 and path.read_bytes() == sound[artifact]

    # `verify` finds it, and a peer supplies it.
    done = []
    rot(owner.artifact_file(first))
    found = owner.cli("verify", "--json", check=False)
    assert (found.returncode, json.loads(found.stdout)["problems"]) == (1, [f"Artifact {first} is damaged."])
    until(lambda: mended(first), "the genesis to be fetched again")

    # A joiner's request finds it, and with no peer to ask, the tip is merged again.
    done = [first]
    other.stop()
    rot(owner.artifact_file(tip))
    (joiner,) = cluster.grow(1)
    assert finish([joiner])["artifact"] == tip
    assert mended(tip)
    assert joiner.artifact_file(tip).read_bytes() == sound[tip]
    assert not joiner.events("refused")
    owner.cli("verify")


def test_pruning_keeps_to_the_budget_and_spares_pins(cluster):
    owner = cluster.found(rounds={"window": "0.1s", "count": 1})
    owner.configure(disk_budget="4MB")
    owner.start().learn("--size", 100_000)
    finish([owner])
    owner.cli("pin", "1")
    owner.cli("amend", "--count", "40")
    owner.learn()
    owner.wait_round(40)

    owner.wait(lambda status: status["disk"]["used_bytes"] <= 4_000_000, "pruning")
    held = [head["round"] for head in owner.heads() if head["held"]]
    assert {0, 1, 39, 40} <= set(held)
    assert len([head for head in owner.heads() if owner.artifact_file(head["artifact"]).exists()]) < 10
    owner.configure(disk_budget="1MB")
    owner.daemon.send_signal(signal.SIGHUP)
    owner.wait(lambda status: any("cannot be pruned" in each for each in status["warnings"]), "a warning")
    assert owner.heads()[1]["held"]
    owner.cli("pin", "1", "--remove")
    until(lambda: not owner.heads()[1]["held"], "the unpinned head to go")


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "small"
    folder.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=24m", "p2pd", folder], capture_output=True
    ).returncode:
        pytest.skip("needs the privilege to mount a small file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_pauses_one_node_which_then_recovers_by_itself(small_disk, cluster):
    owner = cluster.found(rounds={"window": "0.3s"}).start()
    node = cluster.join(name="small/home")
    node.log_file = cluster.folder / "small.log"
    nodes = [owner, node.start()]
    for each in nodes:
        each.learn("--size", 50_000)
    ordeals.until_all_contribute(nodes)

    def fill():
        """Pruning frees room, so it is taken again until the node has nothing left to give."""
        with (small_disk / "filler").open("ab", buffering=0) as file, pytest.raises(OSError, match="space"):
            while True:
                file.write(bytes(1 << 16))
        return True

    paused = node.wait(lambda status: fill() and status["state"] == "paused", "a pause")
    assert "resumes by itself" in paused["warnings"][0]
    owner.wait(lambda status: fill() and status["round"] > paused["round"] + 8, "the other to go on")
    (small_disk / "filler").unlink()

    ordeals.end_and_verify(nodes)
    assert node.events("resumed")
    assert len(node.events("started")) == 1
