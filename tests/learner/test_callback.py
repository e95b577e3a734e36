"""`p2pd.TrainerCallback`, with the test giving the daemon's orders."""

from types import SimpleNamespace

import pytest
import torch
import transformers

import p2pd
from p2pd.core.budget import Budget
from p2pd.core.errors import UsageError
from p2pd.learner.builtin.tiny import tiny_model
from p2pd.learner.trainer_data import TrainerData
from tests.learner.support import tokens

ROWS = [{"input_ids": row, "labels": row, "attention_mask": torch.ones_like(row)} for row in tokens(32)]
CHECKPOINTING = "activation_checkpointing"
if not hasattr(transformers.TrainingArguments, CHECKPOINTING):
    CHECKPOINTING = "gradient_checkpointing"  # its name in older releases


class Conductor(transformers.TrainerCallback):
    """Orders a cut in step 1, a head in step 2, and the run's end in step 3."""

    def __init__(self, daemon):
        self.daemon = daemon

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 0:
            self.daemon.order_cut()
        else:
            head = {path: value * 0.5 for path, value in self.daemon.tip().items()}
            progress = {"budget": Budget(work=10**9), "progress": 0.75}
            self.daemon.order_head(head, finished=state.global_step == 2, **progress)


def trained(daemon, schedule=False, **arguments):
    batches = []

    def collate(rows):
        batches.append(transformers.default_data_collator(rows))
        return batches[-1]

    arguments = {"per_device_train_batch_size": 2, "logging_steps": 1, "disable_tqdm": True} | arguments
    trainer = transformers.Trainer(
        tiny_model(),
        transformers.TrainingArguments(str(daemon.home.path / "out"), use_cpu=True, **arguments),
        data_collator=collate,
        train_dataset=ROWS,
        eval_dataset=ROWS[:2],
        callbacks=[Conductor(daemon), p2pd.TrainerCallback(daemon.home.path, schedule=schedule)],
    )
    trainer.train()
    return trainer, batches


@pytest.mark.parametrize(
    "arguments",
    [{}, {"gradient_accumulation_steps": 3, CHECKPOINTING: True}, {"bf16": True}],
    ids=["plain", "accumulation", "bf16"],
)
def test_a_trainer_reports_its_tokens_and_loss_and_stops_on_the_last_head(daemon, arguments):
    trainer, _ = trained(daemon, **arguments)
    cut = daemon.next_report("cut")
    assert cut["work"] == 32 * arguments.get("gradient_accumulation_steps", 1)
    assert cut["loss"] == pytest.approx(trainer.state.log_history[0]["loss"], rel=1e-3)
    saved = tiny_model().from_pretrained(daemon.home.path / "out/checkpoint-3")
    for model in (trainer.model, saved):
        assert all(torch.equal(model.get_parameter(path), value) for path, value in daemon.tip().items())
    assert not trainer.model._forward_hooks


def test_evaluation_measures_the_head_and_not_the_steps_beyond_it(daemon):
    trained(daemon, eval_strategy="steps", eval_steps=1, learning_rate=0.1)
    batch = transformers.default_data_collator(ROWS[:2])
    assert daemon.next_report("evaluated")["loss"] == pytest.approx(
        tiny_model()(**batch).loss.item(), abs=1e-5
    )


def test_one_script_gives_each_node_its_own_batches(new_daemon):
    one, other = (torch.cat([b["input_ids"] for b in trained(new_daemon())[1]]) for _ in range(2))
    assert not torch.equal(one, other)


@pytest.mark.parametrize("name", ["deepspeed", "fsdp", "load_best_model_at_end"])
def test_a_mode_that_cannot_work_is_refused_by_name(name):
    with pytest.raises(UsageError, match=f"`{name}` cannot join"):
        p2pd.TrainerCallback().on_train_begin(SimpleNamespace(**{name: True}), None, None)


@pytest.mark.parametrize(("schedule", "share"), [(False, 0.98), (True, 0.25)])
def test_the_trainers_schedule_follows_the_run_when_asked_to(daemon, schedule, share):
    trainer, _ = trained(daemon, schedule, max_steps=100, learning_rate=1e-3)
    assert trainer.state.log_history[2]["learning_rate"] == pytest.approx(1e-3 * share)


def test_a_trainers_dataset_is_known_by_its_content_and_measured_by_its_batches():
    def data(rows):
        return TrainerData.of(torch.utils.data.DataLoader(rows, batch_size=4), ranks=1)

    assert data(ROWS).name == data(list(ROWS)).name != data(ROWS[::-1]).name
    assert data(ROWS).pass_work(work=128, batches=2) == len(ROWS) * 16
    assert TrainerData.of(iter(ROWS), ranks=1) is None
