import random
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import p2pd
from p2pd.core.errors import DaemonDownError, P2pdError, UsageError
from p2pd.core.records import Claim, Coverage
from p2pd.learner import link
from p2pd.learner.idle_detector import IdleDetector
from tests.harness import ROOT, environment
from tests.learner.scripted import make_home


def filled(value, dtype=torch.float32, device="cpu"):
    model = nn.Linear(4, 2, bias=False, dtype=dtype, device=device)
    nn.init.constant_(model.weight, value)
    return model


def move(model, amount):
    model.weight.data += amount


def head(value):
    return {"weight": torch.full((2, 4), float(value))}


def only(tensor):
    (value,) = tensor.unique().tolist()
    return value


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(5, 3)
        self.norm = nn.BatchNorm1d(3)
        self.fixed = nn.Linear(3, 3).requires_grad_(False)
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("scratch", torch.zeros(1), persistent=False)


def test_every_step_lands_in_exactly_one_candidate(daemon, device):
    model = filled(10, device=device)
    with p2pd.attach(model, daemon.home.path) as swarm:
        move(model, 1)
        swarm.step(work=1, loss=4.0)
        move(model, 1)
        daemon.order_cut()
        swarm.step(work=3, loss=torch.tensor(2.0, requires_grad=True))
        first = daemon.next_report("cut")
        move(model, 0.5)
        daemon.order_head(head(20))
        swarm.step(work=5)
        assert (only(model.weight), swarm.round) == (20.5, 1)
        daemon.order_cut()
        swarm.step(work=0)
        second = daemon.next_report("cut")
    assert (only(first["tensors"]["weight"]), first["work"], first["loss"]) == (2, 4, 2.5)
    assert (only(second["tensors"]["weight"]), second["work"], second["loss"]) == (0.5, 5, None)
    assert [(cut["sequence"], cut["start"]["round"]) for cut in (first, second)] == [(0, 0), (1, 1)]


def test_a_cut_waits_for_work_and_an_adopt_cancels_it(daemon):
    model = filled(10)
    with p2pd.attach(model, daemon.home.path) as swarm:
        daemon.order_cut()
        swarm.step(work=0)
        swarm.step(work=7)
        assert daemon.next_report("cut")["work"] == 7
        daemon.order_cut()
        daemon.order_head(head(20))
        swarm.step(work=0)
        swarm.step(work=1)
        daemon.order_cut()
        daemon.order_head(head(30))
        swarm.step(work=1)
        cut = daemon.next_report("cut")
    assert (cut["work"], cut["start"]["round"], only(model.weight)) == (2, 1, 30)


def test_rounding_to_the_models_dtype_is_not_progress(daemon, device):
    model = filled(1, torch.bfloat16, device)
    with p2pd.attach(model, daemon.home.path) as swarm:
        daemon.order_head(head(1.001))
        swarm.step(work=1)
        daemon.order_cut()
        swarm.step(work=1)
    assert only(daemon.next_report("cut")["tensors"]["weight"]) == 0
    assert model.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("then", ["cut", "adopt"])
def test_a_non_finite_model_publishes_nothing_and_is_reset(daemon, then):
    model = filled(10)
    optimizer = torch.optim.AdamW(model.parameters())
    with p2pd.attach(model, daemon.home.path, optimizer) as swarm:
        model(torch.full((1, 4), torch.nan)).sum().backward()
        optimizer.step()
        daemon.order_cut() if then == "cut" else daemon.order_head(head(10))
        swarm.step(work=9, loss=float("nan"))
        assert daemon.next_report("cut", "reset") == {"op": "reset", "work": 9}
        assert (only(model.weight), swarm.resets, dict(optimizer.state)) == (10, 1, {})


def test_a_loop_may_reset_by_itself(daemon):
    model = filled(10)
    with p2pd.attach(model, daemon.home.path) as swarm:
        move(model, 1e30)
        swarm.step(work=4)
        swarm.reset()
        assert daemon.next_report("cut", "reset") == {"op": "reset", "work": 4}
        move(model, 1)
        daemon.order_cut()
        swarm.step(work=1)
    cut = daemon.next_report("cut")
    assert (only(cut["tensors"]["weight"]), cut["work"], swarm.resets) == (1, 1, 1)


def test_a_new_epoch_and_the_end_load_the_tip_exactly(daemon):
    model = filled(10)
    with p2pd.attach(model, daemon.home.path) as swarm:
        move(model, 1)
        daemon.order_head(head(3), epoch=1)
        swarm.step(work=1)
        assert (only(model.weight), swarm.resets, swarm.finished) == (3, 1, False)
        move(model, 1)
        daemon.order_head(head(5), finished=True, count=2)
        swarm.step(work=1)
        assert (only(model.weight), swarm.finished, swarm.count) == (5, True, 2)
    late = filled(0)
    with p2pd.attach(late, daemon.home.path) as swarm:
        assert (only(late.weight), swarm.finished) == (5, True)


def test_a_pruned_tip_is_passed_over_for_the_next(daemon):
    model = filled(10)
    with p2pd.attach(model, daemon.home.path) as swarm:
        daemon.order_head(None)
        swarm.step(work=1)
        assert swarm.round == 0
        daemon.order_head(head(7))
        swarm.step(work=1)
        assert (swarm.round, only(model.weight)) == (2, 7)


def test_step_waits_while_paused(daemon):
    model = filled(10)

    def release():
        daemon.next_report("cut")
        daemon.order_head(head(11), paused=False)

    with p2pd.attach(model, daemon.home.path) as swarm:
        daemon.order(cuts=1, paused=True)
        threading.Thread(target=release).start()
        swarm.step(work=1)
        assert swarm.round == 1


def test_a_cut_that_cannot_be_written_keeps_its_work(daemon):
    model = filled(10)
    with p2pd.attach(model, daemon.home.path) as swarm:
        away = daemon.home.handover_folder.rename(daemon.home.path / "away")
        for _ in range(2):
            move(model, 1)
            daemon.order_cut()
            swarm.step(work=1)
            if away.exists():
                away.rename(daemon.home.handover_folder)
    cut = daemon.next_report("cut")
    assert (only(cut["tensors"]["weight"]), cut["work"], cut["sequence"]) == (2, 2, 0)


def test_evaluate_sees_the_tip_and_leaves_no_trace(daemon, device):
    model = filled(10, device=device)
    with p2pd.attach(model, daemon.home.path) as swarm:
        move(model, 2)
        daemon.order_cut()
        swarm.step(work=1)
        (daemon.home.path / "first").unlink()
        assert swarm.evaluate(lambda: model.weight.mean()) == 10
        assert only(model.weight) == 12
        report = daemon.next_report("evaluated")
        assert (report["head"], report["loss"]) == (swarm.head, 10)


def test_roles_ties_and_the_base_of_an_attached_model(daemon):
    model = Mixed()
    with p2pd.attach(model, daemon.home.path) as swarm:
        model.norm(torch.randn(8, 3))
        daemon.order_cut()
        swarm.step(work=1)
        cut = daemon.next_report("cut")["tensors"]
        assert torch.equal(cut["norm.running_mean"], model.norm.running_mean)
        model.norm(torch.randn(8, 3))
        daemon.order_head({**daemon.tip(), "norm.running_mean": torch.ones(3)})
        swarm.step(work=1)
        assert (only(model.norm.running_mean), model.norm.num_batches_tracked) == (1, 2)
    specs = {spec.path: (spec.role, spec.tied_to) for spec in daemon.genesis.tensors}
    assert specs["head.weight"] == ("trainable", "table.weight")
    assert specs["norm.running_var"] == ("buffer", None)
    assert "scratch" not in specs
    base = load_file(daemon.base_folder / "model.safetensors")
    assert sorted(base) == ["fixed.bias", "fixed.weight", "mask", "norm.num_batches_tracked"]
    # A counter that has moved on, a wrapper and a mask that became finite leave it the same model.
    model.mask.zero_()
    with p2pd.attach(nn.DataParallel(model), daemon.home.path) as swarm:
        assert swarm.round == 1


def test_another_model_is_refused_by_name_and_left_unchanged(daemon):
    p2pd.attach(Mixed(), daemon.home.path, base_id="ours").close()
    wider, thawed, other = Mixed(), Mixed(), Mixed()
    wider.fixed = nn.Linear(4, 3).requires_grad_(False)
    thawed.fixed.bias.requires_grad_()
    other.fixed.bias.data += 1
    nn.init.zeros_(other.table.weight)
    for model, base_id, message in (
        (wider, None, r"fixed\.weight .*\[3, 4\].*\[3, 3\]"),
        (thawed, None, r"fixed\.bias is trainable"),
        (other, None, "fingerprint"),
        (Mixed(), "theirs", "`ours`.*`theirs`"),
    ):
        with pytest.raises(P2pdError, match=message):
            p2pd.attach(model, daemon.home.path, base_id=base_id)
    assert only(other.table.weight) == 0


def test_a_model_that_cannot_found_a_run(daemon):
    for model, message in (
        (filled(1).requires_grad_(False), "no trainable"),
        (filled(torch.inf), "`weight` holds inf"),
        (nn.Linear(2, 2, dtype=torch.complex64), "complex64"),
        (nn.Linear(2, 2, device="meta"), "no values"),
        ("gpt2", "not a str"),
    ):
        with pytest.raises(UsageError, match=message):
            p2pd.attach(model, daemon.home.path)
    assert daemon.genesis is None


def test_bad_work_and_a_closed_swarm(daemon):
    with p2pd.attach(filled(1), daemon.home.path) as swarm:
        for work in (-1, 1.5, "3", None, 1 << 41):
            with pytest.raises(UsageError, match="whole number"):
                swarm.step(work=work)
        swarm.step(work=torch.tensor(3))
        assert daemon.next_report("progress")["work"] == 3
    with pytest.raises(UsageError, match="left the run"):
        swarm.step(work=1)


def test_a_claim_goes_out_with_every_later_cut_and_the_peers_claims_come_in(daemon):
    dataset, last_part = "0123456789abcdef", 1 << 1023
    with p2pd.attach(filled(1), daemon.home.path) as swarm:
        assert swarm.data_claims == {}
        swarm.claim_data(dataset, passes=np.int64(2), taken=last_part | 5)
        for _ in range(2):
            daemon.order_cut()
            swarm.step(work=7)
            sent = daemon.next_report("cut")["coverage"]
            assert sent == {"dataset": dataset, "passes": 2, "taken": "8" + "0" * 254 + "5"}
        daemon.order(claims={"peer": Claim(coverage=Coverage(**sent), work=7)})
        swarm.step(work=0)
        ((peer_id, claim),) = swarm.data_claims.items()
    assert peer_id == "peer"
    assert (claim.dataset, claim.passes, claim.taken, claim.work) == (dataset, 2, last_part | 5, 7)


def test_the_manuals_way_to_split_a_dataset(daemon):
    (source,) = re.findall(r"```python\n(def next_part.*?)```", (ROOT / "docs/own-code.md").read_text(), re.S)
    exec(source, example := {"random": random})
    claims = {
        "holder": Claim(coverage=Coverage(dataset="a" * 16, passes=1, taken="b"), work=1),
        "stranger": Claim(coverage=Coverage(dataset="b" * 16, passes=9, taken="f"), work=1),
    }
    with p2pd.attach(filled(1), daemon.home.path) as swarm:
        daemon.order(claims=claims)
        swarm.step(work=0)
        assert example["next_part"](swarm, "a" * 16, 0, 0b0100, parts=4) == (2, 1, 0b1111)
        part, passes, taken = example["next_part"](swarm, "a" * 16, 1, 0b1111, parts=4)
    assert (passes, taken) == (2, 1 << part)


def test_recorded_data_counts_reach_the_daemon(daemon):
    with p2pd.attach(filled(1), daemon.home.path) as swarm:
        swarm.record_data(passes=1, shared_with=2, skipped=np.int64(3), truncated=torch.tensor(4))
        swarm.step(work=1)
    counts = {"passes": 1, "shared_with": 2, "skipped": 3, "truncated": 4, "empty": 0}
    assert daemon.next_report("reading") == {"op": "reading", **counts}


def test_a_bad_data_report_is_refused_and_the_last_good_one_stands(daemon):
    good = {"dataset": "0" * 16, "passes": 1, "taken": 3}
    with p2pd.attach(filled(1), daemon.home.path) as swarm:
        swarm.claim_data(**good)
        for name, values in {
            "dataset": ("wikitext", "A" * 16, None),
            "passes": (-1, 0.5, 1 << 41),
            "taken": (-1, 1 << 1024, "3", {0, 1}),
        }.items():
            for value in values:
                with pytest.raises(UsageError, match="16 lowercase hex digits") as refused:
                    swarm.claim_data(**good | {name: value})
                assert refused.value.reason == "bad_data_report"
        for count in (-1, 1.5, None):
            with pytest.raises(UsageError, match="whole numbers"):
                swarm.record_data(skipped=count)
        daemon.order_cut()
        swarm.step(work=1)
    assert daemon.next_report("cut")["coverage"] == good | {"taken": "3"}
    for call in (swarm.record_data, lambda: swarm.claim_data(**good)):
        with pytest.raises(UsageError, match="left the run"):
            call()


def test_a_script_that_settles_tells_a_restarted_daemon_again_that_it_is_done(daemon, monkeypatch):
    monkeypatch.setattr(IdleDetector, "is_idle", lambda _: False)
    monkeypatch.setattr(link.DaemonLink, "protocol", 2)
    with p2pd.attach(filled(1), daemon.home.path) as swarm:
        (settling := threading.Thread(target=swarm.settle, daemon=True)).start()
        daemon.next_report("done")
        daemon.restart()
        told = [daemon.next_report("attach", "done")["op"] for _ in range(2)]
        daemon.order(finished=True)
        settling.join()
    assert told == ["attach", "done"]


def test_a_daemon_that_is_down_or_stops(daemon, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "DAEMON_START_S", 0)
    with pytest.raises(DaemonDownError, match="p2pd run --home"):
        p2pd.attach(filled(1), make_home(tmp_path / "idle").path)
    with p2pd.attach(filled(1), daemon.home.path, patience_s=0) as swarm:
        daemon.close()
        with pytest.raises(DaemonDownError, match="has stopped"):
            swarm.step(work=1)


@pytest.mark.slow
def test_attaching_imports_no_model_library(daemon):
    script = (
        "import sys, torch, p2pd\n"
        "p2pd.attach(torch.nn.Linear(2, 2), sys.argv[1]).step(work=1)\n"
        "print(*{'transformers', 'peft', 'bitsandbytes', 'libp2p'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, daemon.home.path]
    assert subprocess.check_output(command, env=environment()).strip() == b""
