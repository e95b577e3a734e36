"""The built-in learner's turns between A and B, with the test giving the daemon's orders."""

from contextlib import closing

import pytest
import torch
from peft import LoraConfig, get_peft_model

import p2pd
from p2pd.core.config import RunFile
from p2pd.core.config_reader import check_settings
from p2pd.core.errors import UsageError
from p2pd.core.learning import TrainSettings
from p2pd.learner.builtin.tiny import tiny_model
from p2pd.learner.builtin.trainer import Trainer
from tests.learner.scripted import ScriptedDaemon


@pytest.fixture
def daemon(tmp_path):
    with closing(ScriptedDaemon(tmp_path / "home")) as made:
        yield made


def new_trainer(**settings):
    model = get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"]))
    return Trainer(model, TrainSettings(precision="fp32", **settings), torch.device("cpu"))


def train(trainer):
    trainer.swarm.step(work=1, loss=trainer.step([torch.randint(256, (1, 8))]))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_each_candidate_moves_one_factor_although_training_goes_on_after_the_cut(daemon, optimizer):
    trainer, moved = new_trainer(alternate=True, optimizer=optimizer, weight_decay=0.1), []
    with p2pd.attach(trainer.model, daemon.home.path, trainer.optimizer) as trainer.swarm:
        for overlap in (True, False, True, True):
            train(trainer)
            daemon.order_cut()
            trainer.swarm.step(work=0)
            delta = daemon.next_report("cut")["tensors"]
            moved.append({path.split(".")[-3] for path, values in delta.items() if values.any()})
            if overlap:
                train(trainer)
            daemon.order_head({path: values + 0.9 * delta[path] for path, values in daemon.tip().items()})
            trainer.swarm.step(work=0)
    assert moved == [{"lora_B"}, {"lora_A"}, {"lora_B"}, {"lora_A"}]


def test_the_trainer_follows_the_round_and_an_amended_count(daemon):
    trainer, rates = new_trainer(learning_rate=0.01, warmup_steps=0, warmup_rounds=0.0, decay="linear"), []
    with p2pd.attach(trainer.model, daemon.home.path, trainer.optimizer) as trainer.swarm:
        for count in (None, 3, 5):
            daemon.order(count=count)
            trainer.swarm.step(work=0)
            train(trainer)
            rates.append(trainer.optimizer.param_groups[0]["lr"])
            daemon.order_head(daemon.tip())
    assert rates == pytest.approx([0.01, 0.005, 0.005])


def test_alternating_needs_an_adapter():
    table = {"name": "run", "train": {"alternate": True}}
    with pytest.raises(UsageError, match=r"needs an \[adapter\]"):
        check_settings(table, RunFile, "run.toml")
    assert check_settings(
        table | {"model": {"source": "tiny"}, "adapter": {}}, RunFile, "run.toml"
    ).train.alternate
