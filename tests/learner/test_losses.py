"""The losses against TRL's, and against one batch that holds the same examples."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from p2pd.data.encoding import IGNORED, Encoder
from p2pd.data.examples import Example
from p2pd.data.packing import Packer
from p2pd.learner.builtin.tiny import tiny_model, tiny_tokenizer
from tests.learner import zoo
from tests.learner.rank_scenarios import new_trainer
from tests.learner.support import mixed_model, randomize_adapters, tokens

CPU = torch.device("cpu")
ANSWERS = [("q" * 50, " y"), ("q", "a long answer " * 4), ("Sum:", " four")]
PAIRS = [("Sum:", " four", " five, or so"), ("Tide at Ayr?", " Five metres.", " No."), ("a", "b", "c")]


def batch_of(kind, values):
    examples = [Example(kind, list(value)) for value in values]
    return torch.from_numpy(Packer([examples], Encoder(tiny_tokenizer(), 64), 64).take(len(values)))


def lora_model():
    return randomize_adapters(get_peft_model(tiny_model(), LoraConfig(task_type="CAUSAL_LM", r=4)))


def gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


def loss_and_gradient(model, batches, **settings):
    trainer, seen = new_trainer(copy.deepcopy(model), CPU, max_grad_norm=0, **settings), []
    trainer.optimizer.register_step_pre_hook(lambda *_: seen.append(gradient(trainer.model)))
    return trainer.step(batches), seen[0]


def assert_equal(one, other):
    assert one[0] == pytest.approx(other[0], rel=1e-5)
    assert (one[1] - other[1]).norm() < 1e-4 * other[1].norm()


@pytest.mark.parametrize(("kind", "values"), [("completion", ANSWERS), ("text_pair", PAIRS)])
def test_accumulated_batches_give_the_gradient_of_one(kind, values):
    model, apart = lora_model(), [batch_of(kind, values[:1]), batch_of(kind, values[1:])]
    assert_equal(loss_and_gradient(model, apart), loss_and_gradient(model, [batch_of(kind, values)]))


def test_plain_text_weighs_by_its_tokens_beside_answers():
    model, text, answers = lora_model(), tokens(1, 64), batch_of("completion", ANSWERS[:1])
    labels = text.clone()
    labels[:, 0] = IGNORED
    together = torch.cat([torch.stack([text, labels, torch.arange(64)[None]], 1), answers])
    assert_equal(loss_and_gradient(model, [text, answers]), loss_and_gradient(model, [together]))


def test_the_reference_of_a_quantised_model_is_its_base():
    model, pairs = mixed_model(), [batch_of("text_pair", PAIRS)]
    trainer = new_trainer(model, CPU, learning_rate=1e-2)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    assert trainer.held_out_figures(pairs) == (pytest.approx(0.693147), 0.0)
    for _ in range(5):
        trainer.step(pairs)
    loss, wins = trainer.held_out_figures(pairs)
    assert (loss < 0.6, wins) == (True, 1.0)


def test_a_new_adapter_equals_its_reference_whatever_the_dropout():
    config = AutoConfig.for_model("opt", **zoo.SETTINGS["opt"] | {"dropout": 0.3, "attention_dropout": 0.3})
    model = get_peft_model(AutoModelForCausalLM.from_config(config), LoraConfig(task_type="CAUSAL_LM", r=4))
    assert new_trainer(model, CPU).step([batch_of("text_pair", PAIRS)]) == pytest.approx(0.693147, abs=1e-5)


def by_trl(kind, records, model, folder, **settings):
    """Its loss and gradient on one batch of all the records, from its own tokenizing."""
    import trl
    from datasets import Dataset

    config = getattr(trl, f"{kind}Config")(
        str(folder), use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", **settings
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=config, train_dataset=Dataset.from_list(records), processing_class=tiny_tokenizer()
    )
    randomize_adapters(model)  # now, or TRL would take the adapter that it found for the reference
    loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return float(loss.detach()), gradient(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trl_kind", "kind", "values", "theirs", "ours"),
    [("SFT", "completion", ANSWERS, {}, {}), ("DPO", "text_pair", PAIRS, {"beta": 0.3}, {"dpo_beta": 0.3})],
    ids=["supervised", "dpo"],
)
def test_the_loss_equals_trls(tmp_path, trl_kind, kind, values, theirs, ours):
    records = [Example(kind, list(value)).record for value in values]
    model = get_peft_model(tiny_model(), LoraConfig(task_type="CAUSAL_LM", r=4))
    wanted = by_trl(trl_kind, records, model, tmp_path, **theirs)
    found = loss_and_gradient(lora_model(), [batch_of(kind, values)], **ours)
    print(f"{trl_kind}: {found[0]} here, {wanted[0]} in TRL")
    assert abs(wanted[0] - 0.693147) > 1e-3  # so the reference is not the model itself
    assert_equal(found, wanted)
