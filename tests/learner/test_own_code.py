"""The examples and users' data, under real daemons."""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import p2pd
from p2pd.learner.builtin.tiny import tiny_model
from tests.harness import ROOT, alive, finish, until
from tests.learner.support import TRAIN, saved
from tests.texts import write_text

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
EXAMPLES = ROOT / "examples"


def authors(node):
    return {each["peer_id"] for head in node.heads() for each in head["candidates"]}


@pytest.mark.long
def test_two_trainer_scripts_end_on_one_artifact(cluster, tmp_path):
    model, text = saved(tiny_model(), tmp_path / "model"), Path(write_text(tmp_path / "a.txt"))
    text.write_text(text.read_text()[:8000])
    script = ("--script", f"{EXAMPLES / 'trainer.py'} {model} {text} out")
    nodes = [cluster.found(*script, rounds={"window": "1s", "min_peers": 2}).start()]
    nodes.append(cluster.join(*script).start())

    for node in nodes:
        node.wait(lambda _, node=node: node.events("script ended"), "the script's end")

    assert len({node.status()["artifact"] for node in nodes}) == 1
    assert authors(nodes[0]) == {node.peer_id for node in nodes}
    tip = load_file(nodes[0].artifact_file(nodes[0].status()["artifact"]))
    for node in nodes:
        own = load_file(node.home / "out/adapter_model.safetensors")
        assert all(torch.equal(own[path.replace(".default", "")], value) for path, value in tip.items())
        assert node.status()["eval_loss"]
        assert not node.events("learner failed")


def test_the_vision_example_is_supervised_and_never_outlives_its_daemon(cluster, tmp_path):
    node = cluster.found("--script", EXAMPLES / "vision.py").start()
    status = node.wait(lambda status: (status["best_eval_loss"] or 1) < 0.3, "a low held-out loss")
    assert load_file(node.artifact_file(status["artifact"]))["1.running_var"].ne(1).all()
    parent = status["learner"]["pid"]
    (script,) = map(int, Path(f"/proc/{parent}/task/{parent}/children").read_text().split())
    node.kill()
    until(lambda: not alive(script) and not alive(parent), "the script's end")


def test_a_script_that_fails_is_started_again_and_one_that_is_missing_is_named(cluster, tmp_path):
    (script := tmp_path / "my script.py").write_text(
        "import os, sys; sys.exit(f'no {os.environ[sys.argv[1]]}')"
    )
    node = cluster.found("--script", f"'{script}' P2PD_HOME").start()
    status = node.wait(lambda status: status["learner"]["restarts"], "a restart")
    assert f"exit code 1. no {node.home}" in status["learner"]["last_error"]
    node.stop()
    script.unlink()
    refused = node.cli("run", check=False)
    assert (refused.returncode, "my script.py does not exist" in refused.stderr) == (2, True)


def test_the_encoder_decoder_example(cluster, tmp_path, monkeypatch):
    config = transformers.T5Config(
        vocab_size=256, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = saved(transformers.T5ForConditionalGeneration(config), tmp_path / "model")
    (file := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"source": str(n), "target": "yes"}) + "\n" for n in range(99))
    )
    node = cluster.found(rounds={"window": "500ms", "count": 2}).start()
    monkeypatch.setenv("P2PD_HOME", str(node.home))
    monkeypatch.setattr(sys, "argv", ["seq2seq.py", model, str(file)])

    trained = runpy.run_path(EXAMPLES / "seq2seq.py")["model"].state_dict()

    tip, first = (
        load_file(node.artifact_file(finish([node])["artifact"])),
        load_file(f"{model}/model.safetensors"),
    )
    assert all(torch.equal(trained[path], value) for path, value in tip.items())
    assert not torch.equal(tip["shared.weight"], first["shared.weight"])


def test_a_script_outlives_its_daemon_with_its_work_and_the_best_head_is_kept(cluster, tmp_path):
    merge = {"root_ema": 1.0, "momentum": 0.0, "codec": "fp32"}
    node = cluster.found(rounds={"window": "300ms"}, merge=merge)
    node.configure(disk_budget=1)
    node.start()
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.zero_()
    with p2pd.attach(model, node.home) as swarm:
        os.kill(node.daemon.pid, signal.SIGKILL)
        node.daemon.wait()
        node.start(wait=False)
        model.weight.data += 1
        swarm.step(work=7)
        swarm.settle(wait=False)
        assert (model.weight.item(), node.status()["work"]["merged"]) == (1, 7)
        assert (
            "knows no best head" in node.cli("export", tmp_path / "no", "--head", "best", check=False).stderr
        )
        best = swarm.round
        for loss in (1.0, 1.5, 1.4, 1.3):
            assert not node.status()["warnings"][1:]
            swarm.evaluate(lambda loss=loss: loss)
            model.weight.data += 1
            swarm.step(work=1)
            until(lambda head=swarm.head: swarm.step(work=0) or swarm.head != head, "the next head")
        node.wait(lambda status: f"climbed to 1.3000, from 1.0000 in round {best}" in str(status["warnings"]))
        until(lambda: not node.artifact_file(node.heads()[best + 1]["artifact"]).exists(), "pruning")
        node.cli("export", tmp_path / "best", "--head", "best")
        assert load_file(tmp_path / "best/model.safetensors")["weight"].item() == 1
        swarm.evaluate(lambda: 9.0, sample="other data")
        node.wait(lambda status: status["best_eval_loss"] == 9.0, "the old losses to go")


def test_two_nodes_share_one_table_of_answers(cluster, tmp_path):
    rows = [f"{n} and 1;{n + 1}" for n in range(3000)] + ["a;b;c", "no answer;"] + ["long;" + "x" * 40] * 300
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.CSV").write_text("\n".join(["Sums", "Q;A", *rows]), "utf-16")
    (tmp_path / "data/test.csv").write_text(
        "q,a\n" + "".join(f"{n} and 1,{n + 1}\n" for n in range(3001, 4000, 37))
    )
    options = ("--data", tmp_path / "data", "--eval-data", tmp_path / "data/test.csv", "--skip-bad")
    options += ("--field", "prompt=q", "--field", "completion=a")
    run = {"model": {"source": "tiny"}, "train": TRAIN, "rounds": {"window": "500ms", "min_peers": 2}}
    nodes = [cluster.found(*options, **run).start(), cluster.join(*options).start()]

    def shares(status):
        data = status["learner"]["data"]
        return data and data["shared_with"] == 1 and data["truncated"] and status["round"] >= 2

    data = [node.wait(shares, "the other holder")["learner"]["data"] for node in nodes]

    assert [(each["skipped"], each["empty"]) for each in data] == [(1, 1)] * 2
    shown = nodes[0].cli("status").stdout
    assert all(words in shown for words in ("shared with 1 peer", "were skipped", "truncated", "left out"))
    nodes[0].wait(lambda status: status["best_round"], "a lower held-out loss than round 0's")
    nodes[0].wait(lambda status: (status["eval_round"] or 0) >= status["best_round"], "the latest's round")
