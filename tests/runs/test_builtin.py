"""Queued runs and steering, with the built-in learner on the tiny model."""

import json
import shutil
import tomllib

import pytest
import tomli_w

from p2pd.core.home import Home
from p2pd.learner.builtin import tiny
from p2pd.store.store import Store
from tests.harness import LOOPBACK, finish, until
from tests.runs.support import command, finished, run_file, runs, warned
from tests.texts import write_text

pytestmark = [pytest.mark.slow, pytest.mark.long]

TINY = {"model": {"source": "tiny"}, "train": {"sequence_length": 32, "learning_rate": 2e-3}}


def base_files(node):
    """Each as the file system knows it. A download makes a new file, even from chunks that are here."""
    with Store(Home(node.home)) as store:
        files = [store.artifacts.path(each.artifact.id) for each in store.ledger.run.genesis.base.files]
    return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


def test_three_nodes_and_a_hub_run_three_lora_runs_on_one_base(cluster, tmp_path):
    texts = [write_text(tmp_path / f"{part}.txt", part) for part in range(4)]
    a = cluster.node("a")
    options = ("--model", "tiny", "--lora", "--work", "20k", "--min-peers", "3", "--listen", LOOPBACK)
    assert "20,480 values" in a.cli("init", *options, "--data", texts[0], "--eval-data", texts[3]).stdout
    a.start()
    hub = cluster.join("--follow", name="hub").start()
    b, c = (cluster.join("--follow", "--data", texts[part], name="abc"[part]).start() for part in (1, 2))
    nodes = [a, b, c, hub]
    first = finish(nodes)
    held = [base_files(node) for node in nodes]

    c.kill()
    settings = tomllib.loads(command(a.home, "config", "show"))
    files = []
    for name, more in (("second", {}), ("third", {"start": {"run": "second", "head": "best"}})):
        train = settings["train"] | {"learning_rate": 1e-3}
        files.append(tmp_path / f"{name}.toml")
        files[-1].write_text(tomli_w.dumps(settings | {"name": name, "train": train} | more))
    a.cli("next", *files)
    for node in (a, b, hub):
        node.wait(lambda status: (status["run_number"], status["round"]) == (2, 0), "run 2")
    c.start()  # no head of run 2 can be made without it
    a.cli("wait", timeout=600)
    lasts = [finished(node, 3) for node in nodes]

    assert base_files(a).keys() == held[0].keys()  # the owner's node writes them anew
    assert [base_files(node) for node in nodes[1:]] == held[1:]
    assert len({status["head"] for status in lasts}) == 1
    listed = runs(a.home)
    assert listed[0]["head"] == first["head"]
    for node in nodes:
        assert [(run["head"], run["state"]) for run in runs(node.home)] == [
            (r["head"], "finished") for r in listed
        ]
    for number in (1, 2, 3):
        heads = json.loads(command(a.home, "heads", "--run", number, "--json"))
        assert {each["peer_id"] for head in heads for each in head["candidates"]} >= {c.peer_id, b.peer_id}
    second = json.loads(command(a.home, "heads", "--run", "second", "--json"))
    assert a.heads()[0]["artifact"] == second[listed[1]["best_round"]]["artifact"]
    assert "of run 1" in hub.cli("export", tmp_path / "out", "--run", "1").stdout
    assert (tmp_path / "out/adapter_model.safetensors").exists()
    print(command(a.home, "runs"), command(hub.home, "runs"))


def test_a_run_that_cannot_start_leaves_nodes_serving_and_tells_the_owner(cluster, tmp_path):
    owner = cluster.found(**TINY, rounds={"window": "0.2s"}).start()
    data = tmp_path / "private.jsonl"
    data.write_text('{"text": "words"}\n')
    short_of_room, unfit = (
        cluster.join("--follow", "--name", "small"),
        cluster.join("--follow", "--data", data),
    )
    short_of_room.configure(disk_budget="600kB")
    owner.wait_round(0)
    short_of_room.start().wait_round(0)
    command(owner.home, "finish", "--at-tip")
    data.write_text('{"text": "a secret\n')
    impossible = run_file(tmp_path, "impossible", **TINY, adapter={"targets": "no_such_layer"})
    command(owner.home, "next", impossible, run_file(tmp_path, "lora", **TINY, adapter={}))
    owner.wait(lambda status: (status["run_number"], status["round"]) == (3, 0), "run 3")
    unfit.configure(data=None)
    unfit.start().wait(lambda status: status["run_number"] == 3, "run 3")
    unfit.stop()
    unfit.configure(data=str(data))
    unfit.start()

    warned(owner, "cannot start run 3. The base needs")
    said = " ".join(warned(owner, "cannot start run 3. Its data")["warnings"])
    assert "secret" not in said and "private" not in said
    for node in (short_of_room, unfit):
        assert node.wait_state("serving")["run_number"] == 3
    assert "private.jsonl" in unfit.status()["learner"]["last_error"]
    assert "no_such_layer" in runs(short_of_room.home)[1]["failure"]
    print(command(owner.home, "runs"), command(owner.home, "status"), command(short_of_room.home, "status"))

    command(short_of_room.home, "runs", "--remove", "1")
    short_of_room.configure(disk_budget="2MB")
    short_of_room.daemon.send_signal(1)
    until(lambda: [each["peer_id"] for each in runs(owner.home)[2]["absent"]] == [unfit.peer_id], "room")


def test_a_new_rate_comes_at_one_round_and_patience_then_ends_the_run(cluster, tmp_path):
    texts = [write_text(tmp_path / f"{part}.txt", part) for part in range(3)]
    train = TINY["train"] | {"warmup_rounds": 0}
    rounds = {"window": "0.5s", "min_peers": 2}
    owner = cluster.found(
        "--data", texts[0], "--eval-data", texts[2], **TINY | {"train": train}, rounds=rounds
    )
    owner.start()
    other = cluster.join("--data", texts[1]).start()
    owner.wait_round(3)
    owner.cli("amend", "--learning-rate", "1e-9")
    told = [until(lambda n=node: n.events("learning rate"), "the rate")[0] for node in (owner, other)]
    assert len({(each["rate"], each["from_round"]) for each in told}) == 1
    changed_at = told[0]["from_round"]
    owner.wait_round(changed_at + 5)
    heads = owner.heads()
    for node in (owner, other):
        own = [
            (head["round"] - 1 - each["rounds_late"], each)
            for head in heads
            for each in head["candidates"]
            if each["peer_id"] == node.peer_id
        ]
        before, latest = [each for start, each in own if start < changed_at], own[-1][1]
        print([(start, each["work"], each["norm"], each["learning_rate"]) for start, each in own])
        assert latest["learning_rate"] <= 1e-9 and all(each["learning_rate"] > 1e-5 for each in before)
        # What is left is the codec's residual of the largest deltas, which takes some rounds to drain.
        assert latest["norm"] < max(each["norm"] for each in before) / 10

    owner.cli("amend", "--learning-rate", "0.2", "--patience", "2")
    last = finish([owner, other])
    assert owner.events("stopping early") and last["finishing"]
    assert last["best_round"] <= last["round"] - 2


def test_the_owner_founds_the_next_run_on_its_own_copy_of_a_hubs_model(cluster, tmp_path, monkeypatch):
    cached = tmp_path / "cache/models--someone--model"
    for part in (tiny.tiny_model(), tiny.tiny_tokenizer()):
        part.save_pretrained(cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    tables = TINY | {"model": {"source": "someone/model", "quantization": "nf4"}}
    text = write_text(tmp_path / "a.txt")
    owner = cluster.found("--data", text, **tables, adapter={}, rounds={"window": "0.2s", "count": 1}).start()
    finished(owner, 1)
    held = base_files(owner)

    shutil.rmtree(cached)
    command(owner.home, "next", run_file(tmp_path, "second", **tables, adapter={"rank": 2}))
    assert finished(owner, 2)["work"]["merged"]
    assert base_files(owner).keys() == held.keys()
    first, second = (json.loads(command(owner.home, "adapters", "--run", n, "--json"))[0] for n in (1, 2))
    assert first["base_id"] == second["base_id"] == "someone/model"
    assert first["size_bytes"] > 2 * second["size_bytes"]


def test_the_last_head_of_a_run_without_a_budget_is_measured_before_wait_returns(cluster, tmp_path):
    train = TINY["train"] | {"eval_batches": 64}  # too costly to measure at every head
    data = ("--data", write_text(tmp_path / "a.txt"), "--eval-data", write_text(tmp_path / "b.txt", 1))
    owner = cluster.found(*data, **TINY | {"train": train}, rounds={"window": "auto"}).start()
    owner.wait_round(2)
    command(owner.home, "finish")
    command(owner.home, "wait")
    assert owner.heads()[-1]["eval_loss"] is not None
