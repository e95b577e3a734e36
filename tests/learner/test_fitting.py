"""Choosing a plan for a card, stepping down from it, and the precisions."""

import copy

import pytest
import torch

from benchmarks.gpu.models import LLAMA_1B, LLAMA_8B
from p2pd.core.config import NodeSettings
from p2pd.core.config_reader import check_settings
from p2pd.core.errors import P2pdError
from p2pd.core.manifest import RunSettings
from p2pd.learner.builtin.fitting import Fit
from p2pd.learner.builtin.footprint import Footprint, size_of
from p2pd.learner.builtin.plan import Hardware
from p2pd.learner.builtin.prediction import size_of_config, size_of_source
from p2pd.learner.builtin.tiny import tiny_model
from tests.learner import architectures
from tests.learner.rank_scenarios import new_trainer
from tests.learner.support import bits, first_model, limit_passes, mixed_model, saved, tokens
from tests.learner.test_builtin import NORM, first_moments, gradient

CPU = torch.device("cpu")
QLORA = {"model": {"quantization": "nf4"}, "adapter": {"rank": 16}}


def run_of(**tables):
    return check_settings({"name": "test", "model": {}} | tables, RunSettings, "run.toml")


@pytest.fixture(autouse=True)
def _any_torch(monkeypatch):
    monkeypatch.setattr("p2pd.learner.builtin.footprint.SHARDS_A_BASE", True)


@pytest.fixture(scope="module")
def sizes():
    return {"8b": size_of_config(LLAMA_8B, run_of(**QLORA)), "1b": size_of_config(LLAMA_1B, run_of())}


def fit_on(size, gigabytes, count=1, bf16=True, train=None, file=None, **node):
    hardware = Hardware("cuda", count, int(gigabytes * 1e9), bf16)
    return Fit(Footprint.of(size, run_of(train=train or {}).train, NodeSettings(**node), hardware), file)


LONG = {"sequence_length": 2048}


@pytest.mark.parametrize(
    ("model", "card", "plan"),
    [
        ("8b", {"gigabytes": 11.4, "train": LONG}, "2 rows a pass, bf16, checkpointing"),
        ("8b", {"gigabytes": 80, "train": LONG}, "4 rows a pass, bf16"),
        ("8b", {"gigabytes": 80, "train": {"gradient_accumulation": 4}}, "16 rows a pass, bf16"),
        ("8b", {"gigabytes": 15, "bf16": False}, "4 rows a pass, fp16, checkpointing"),
        ("8b", {"gigabytes": 80, "bf16": False, "train": {"precision": "bf16"}}, "4 rows a pass, fp16"),
        ("8b", {"gigabytes": 80, "train": {"precision": "bf16"}, "precision": "fp32"}, "4 rows a pass, fp32"),
        (
            "8b",
            {"gigabytes": 80, "train": {"gradient_checkpointing": True}},
            "4 rows a pass, bf16, checkpointing",
        ),
        ("8b", {"gigabytes": 24, "train": LONG, "gradient_checkpointing": False}, "1 row a pass, bf16"),
        ("8b", {"gigabytes": 80, "batch_size": 2, "gradient_accumulation": 8}, "2 rows a pass, bf16"),
        ("8b", {"gigabytes": 24, "count": 2}, "4 rows a pass, bf16"),
        ("8b", {"gigabytes": 24, "count": 2, "shard": True}, "4 rows a pass, bf16, sharded"),
        ("1b", {"gigabytes": 15, "count": 4}, "4 rows a pass, bf16, checkpointing, sharded"),
    ],
)
def test_the_plan_suits_the_card_and_follows_what_is_set(sizes, model, card, plan):
    fit = fit_on(sizes[model], **card)
    assert (str(fit.plan), fit.fits) == (plan, True)


def test_what_cannot_fit_is_told_what_would_help(sizes):
    fit = fit_on(sizes["1b"], 12)
    assert not fit.fits
    assert fit.remedy.startswith("Give the node more or larger `devices`. Or found a run with an [adapter]")
    assert fit_on(sizes["8b"], 12, train=LONG, batch_size=16).remedy.startswith("Remove `batch_size`")


def test_an_older_pytorch_shards_no_frozen_base_and_says_so(sizes, monkeypatch):
    for module in ("footprint", "fitting"):
        monkeypatch.setattr(f"p2pd.learner.builtin.{module}.SHARDS_A_BASE", False)
    assert fit_on(sizes["1b"], 15, count=4).plan.sharded
    fit = fit_on(sizes["8b"], 6, count=4)
    assert (fit.fits, fit.plan.sharded) == (False, False)
    assert fit.remedy.startswith("Install PyTorch 2.12 or newer")
    with pytest.raises(P2pdError, match="`shard` is set, and this PyTorch cannot"):
        fit_on(sizes["8b"], 80, count=2, shard=True)


def test_each_step_down_needs_less_and_sharding_takes_a_restart(sizes, tmp_path):
    def start(gigabytes=80):
        return fit_on(sizes["8b"], gigabytes, count=2, train=LONG, file=tmp_path / "plan.json")

    fit, peaks = start(), []
    with pytest.raises(P2pdError, match=r"It starts again with .* sharded"):
        while True:
            peaks.append(fit.footprint.peak_bytes(fit.plan))
            fit.step_down()
    assert len(peaks) > 3
    assert peaks == sorted(set(peaks), reverse=True)
    assert start().plan.sharded
    assert "ran out of memory with 4 rows a pass, bf16. It goes on with" in start().warnings[0]
    assert not start(24).plan.sharded  # another card has its own prediction
    (tmp_path / "plan.json").write_text("{")
    assert not start().plan.sharded


def test_a_plan_that_is_predicted_no_smaller_is_tried_before_giving_up(sizes):
    fit = fit_on(sizes["1b"], 80, train={"sequence_length": 64})
    first = fit.plan
    fit.step_down()
    assert fit.footprint.peak_bytes(fit.plan) >= fit.footprint.peak_bytes(first)
    assert (first.checkpointing, fit.plan.checkpointing) == (False, True)


def test_an_update_that_runs_out_of_memory_is_not_blamed_on_the_batch(device):
    trainer = new_trainer(tiny_model(), device)
    trainer.optimizer.register_step_pre_hook(
        lambda *_: torch.empty(1 << 60, dtype=torch.uint8, device=device)
    )
    with pytest.raises(P2pdError, match=r"out of memory while updating the weights.* larger `devices`"):
        trainer.step([tokens()])


@pytest.mark.parametrize("tables", [{}, {"adapter": {"modules_to_save": ["norm"]}}, QLORA], ids=str)
def test_the_size_from_a_configuration_is_that_of_the_model(tmp_path, tables):
    source = saved(architectures.llama().bfloat16(), tmp_path / "source")
    built, foreseen = (
        size_of(first_model(source, tmp_path / "base", **tables)),
        size_of_source(source, run_of(**tables)),
    )
    assert vars(foreseen) == pytest.approx(vars(built), rel=0.02)


def test_a_step_that_runs_out_of_memory_is_taken_again_in_smaller_passes(device, caplog):
    model = mixed_model()
    trainer = new_trainer(copy.deepcopy(model), device, max_grad_norm=0.0, sequence_length=16)
    assert trainer.isolation.packs
    limit_passes(trainer.model, tokens_=32)
    trainer.step([tokens(4)])
    assert torch.allclose(10 * first_moments(trainer), gradient(device, [tokens(4)]), atol=1e-6)
    said = "ran out of memory with 4 rows a pass, fp32. It goes on with"
    assert said in caplog.text
    assert trainer.warnings == [f"The learner {said} 2 rows a pass, fp32, checkpointing."]
    limit_passes(trainer.model, tokens_=8)
    with pytest.raises(P2pdError, match=r"ran out of memory with 1 row a pass, .* larger `devices`"):
        trainer.step([tokens(4)])


def test_float16_scales_the_loss_so_that_small_gradients_survive(device, monkeypatch):
    def error(first_scale):
        monkeypatch.setattr("p2pd.learner.builtin.update._FIRST_SCALE", first_scale)
        found = []
        for node in ({"precision": "fp16"}, {}):
            model = tiny_model()
            model.get_parameter(NORM).data.fill_(1e-4)
            trainer = new_trainer(model, device, node, max_grad_norm=0.0)
            trainer.step([tokens(4)])
            found.append(trainer.optimizer.state[model.model.layers[0].mlp.up_proj.weight]["exp_avg"])
        return (found[0] - found[1]).norm() / found[1].norm()

    assert error(2.0**14) < 0.01 < 0.1 < error(1.0)


def test_a_scale_that_overflows_is_lowered_and_is_no_sign_of_spoilt_weights(device, monkeypatch, caplog):
    monkeypatch.setattr("p2pd.learner.builtin.update._FIRST_SCALE", 2.0**24)
    trainer = new_trainer(tiny_model(), device, {"precision": "fp16"})
    before = bits(trainer.model)
    assert trainer.step([tokens()]) is None
    assert (bits(trainer.model), trainer.skipped) == (before, 0)
    assert "A step overflowed float16, and was skipped. The loss scale is now 8388608." in caplog.text
    assert any(trainer.step([tokens()]) for _ in range(30))


@pytest.mark.parametrize("reads_late", [False, True])
def test_the_scale_comes_back_when_spoilt_weights_have_run_it_down(device, reads_late):
    trainer, spoilt = new_trainer(tiny_model(), device, {"precision": "fp16"}), False
    trainer.reads_late = reads_late
    trainer.model.get_parameter(NORM).register_hook(lambda each: each * torch.inf if spoilt else each)
    assert trainer.step([tokens(1, 32)])
    first, spoilt = trainer._scale.value, True
    while trainer.skipped < 3:
        trainer.step([tokens(1, 32)])
    assert first > trainer._scale.value == 1
    spoilt = False
    losses = [trainer.step([tokens(1, 32)]) for _ in range(4)]
    assert (all(losses[1:]), trainer._scale.value) == (True, first)


def test_reading_late_takes_the_same_steps_and_skips_the_same(device):
    def run(reads_late):
        trainer, spoilt, losses = new_trainer(tiny_model(), device), [], []
        trainer.reads_late = reads_late
        trainer.model.get_parameter(NORM).register_hook(lambda each: each * torch.inf if spoilt else each)
        for step in range(5):
            spoilt[:] = [True] * (step == 2)
            losses.append(trainer.step([tokens(seed=step)]))
        return losses, trainer.warm_steps, torch.cat([each.flatten() for each in trainer.model.parameters()])

    (late, late_steps, late_weights), (losses, steps, weights) = run(True), run(False)
    assert losses[2] is None
    assert late == pytest.approx([losses[0], *losses[:-1]])
    assert late_steps == steps == 4
    assert torch.allclose(late_weights, weights, atol=1e-6)
