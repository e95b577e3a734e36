"""Budgets and the automatic window, with real daemons and real learners."""

import json
from itertools import pairwise

import pytest

from tests.harness import PATIENCE_S, finish
from tests.texts import write_text

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sys, time, torch, p2pd
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
optimizer, seen = torch.optim.AdamW(model.parameters(), 1e-2), []
torch.seed()
with p2pd.attach(model, sys.argv[1], optimizer) as swarm:
    if sys.argv[2:]:
        swarm.record_dataset(sys.argv[2], int(sys.argv[3]))
    while not swarm.finished:
        inputs = torch.randn(10, 8)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward(), optimizer.step(), optimizer.zero_grad(), time.sleep(0.03)
        swarm.step(work=10, loss=loss)
        seen.append(swarm.progress)
json.dump(seen, open(sys.argv[1] + ".json", "w"))
"""


def test_with_only_work_set_scripts_follow_the_run_to_its_end(cluster):
    owner = cluster.found(rounds={"work": "3k", "min_peers": 2}).start()
    nodes = [owner, *cluster.grow(1)]
    scripts = [node.spawn("-c", SCRIPT, node.home) for node in nodes]
    last = finish(nodes)

    assert [script.wait(PATIENCE_S) for script in scripts] == [0, 0]
    *_, before, head = heads = owner.heads()
    assert before["work"] < 3000 <= head["work"]
    assert {each["peer_id"] for each in head["candidates"]} == {node.peer_id for node in nodes}
    assert head["candidates"][0]["loss"] < heads[1]["candidates"][0]["loss"]
    assert (last["protocol"], last["progress"], last["eta_s"]) == (2, 1, 0)
    assert last["timing"]["window_limit"] not in ("setting", "unmeasured")
    assert last["timing"]["step_s"] >= 0.03
    assert last["timing"]["window_s"] == nodes[1].status()["timing"]["window_s"]
    seen = json.loads(owner.home.with_suffix(".json").read_text())
    assert all(before <= after for before, after in pairwise(seen))
    assert (0 < seen[0] < 0.1, seen[-1], len(set(seen)) > 1.5 * len(heads)) == (True, 1, True)
    assert "100% of the way to 3,000 work" in owner.cli("status").stdout
    assert "past 1,000 work" in owner.cli("amend", "--work", "1k", check=False).stderr
    assert "reports no dataset" in owner.cli("amend", "--epochs", 2, check=False).stderr
    assert "keep one of them" in owner.cli("amend", "--work", "9k", "--count", 99, check=False).stderr
    owner.cli("amend", "--work", 2 * head["work"])
    nodes[1].wait(lambda status: status["progress"] == 0.5, "the new budget")
    assert json.loads(owner.cli("verify", "--json").stdout)["ok"]


def test_epochs_count_each_distinct_dataset_once_and_need_one(cluster):
    owner = cluster.found(rounds={"epochs": 2, "min_peers": 3}).start()
    nodes = [owner, *cluster.grow(2)]
    with (cluster.folder / "errors").open("w+") as errors:
        assert owner.spawn("-c", SCRIPT, owner.home, stderr=errors).wait(PATIENCE_S) == 1
        errors.seek(0)
        assert "budget is in `epochs`, and this script reports no dataset" in errors.read()
    for node, dataset in zip(nodes, [("plays", 1000), ("plays", 1000), ("manual", 3000)], strict=True):
        node.spawn("-c", SCRIPT, node.home, *dataset)
    finish(nodes)

    # Round 1's authors have not all heard of each other's data yet, so it may count for more.
    works = [head["work"] for head in owner.heads()]
    assert works[-2] < 8000 <= works[-1] + 3 * works[1]


def test_the_built_in_learner_ends_after_its_epochs_and_measures_the_last_head(cluster, tmp_path):
    write_text(data := tmp_path / "text.txt")
    data.write_text(data.read_text()[:20_000])
    train = {"sequence_length": 32, "batch_size": 4, "learning_rate": 3e-3}
    node = cluster.found(
        "--data", data, "--eval-data", data, model={"source": "tiny"}, train=train, rounds={"epochs": 1.5}
    ).start()
    node.wait(lambda status: status["state"] == "finished" and status["learner"]["pid"] is None, "the end")

    first, *_, before, last = node.heads()
    tokens = data.stat().st_size  # the tiny model reads bytes
    assert before["work"] < 1.1 * 1.5 * tokens and last["work"] > 0.9 * 1.5 * tokens
    assert last["eval_loss"] < first["eval_loss"]


def test_a_run_of_protocol_1_refuses_an_amendment_that_it_cannot_express(cluster):
    owner = cluster.found(protocol=1)
    for flags in (("--work", "1M"), ("--window", "auto")):
        done = owner.cli("amend", *flags, check=False)
        assert (done.returncode, "protocol 1, which cannot express" in done.stderr) == (2, True)
