"""Packed examples never see each other, whatever the model."""

import pytest
import torch
import transformers
from torch import nn

from p2pd.core.errors import UsageError
from tests.learner import zoo
from tests.learner.rank_scenarios import new_trainer
from tests.learner.support import packed_row, tokens

CPU = torch.device("cpu")
SAMPLE = ["bloom", "gemma3", "jamba", "lfm2", "llama", "mamba", "qwen2_5_vl", "qwen3_5_text", "qwen3_moe"]
LEAKING = {*zoo.RECURRENT, "bloom", "qwen3_5", "qwen3_5_moe"}
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", sorted(zoo.SETTINGS.keys() - {"phimoe"}) if zoo.TAKE_ALL else SAMPLE)
def test_packed_examples_give_the_loss_and_gradient_that_they_give_apart(name):
    """Not PhiMoE, whose router draws lots for each token."""
    examples = [tokens(1, length, seed=length)[0] for length in (5, 14, 3, 8)]
    trainer, stock = new_trainer(zoo.build(name), CPU, max_grad_norm=0.0), zoo.build(name).train()
    counted = sum(len(each) - 1 for each in examples)
    expected = sum(
        stock(input_ids=each[None], labels=each[None], use_cache=False).loss * (len(each) - 1) / counted
        for each in examples
    )
    expected.backward()
    batch = packed_row(examples, 32)
    assert trainer.mean_loss([batch]) == pytest.approx(float(expected.detach()), abs=1e-5)
    assert trainer.step([batch]) == pytest.approx(float(expected.detach()), abs=1e-5)
    first_moment = trainer.optimizer.state[trainer.model.get_input_embeddings().weight]["exp_avg"]
    assert torch.allclose(10 * first_moment, stock.get_input_embeddings().weight.grad, atol=1e-4)
    assert trainer.isolation.packs == (name not in LEAKING)
    assert trainer.warnings == []  # so no fast path gave way


def test_unpacked_examples_need_no_more_memory_and_it_is_said_once(caplog):
    trainer = new_trainer(zoo.build("mamba"), CPU)
    trainer.step([tokens()])
    assert "not packed" not in caplog.text  # plain text is the same for every model
    rows = [[30], [2] * 16, [9, 3, 20]]
    batch = torch.cat([packed_row([tokens(1, length)[0] for length in row], 32) for row in rows])
    for _ in range(2):
        parts = trainer.isolation.apart([batch])
    assert [tuple(part[:, 0].shape) for part in parts] == [(3, 30), (17, 3)]
    assert caplog.text.count("so they are not packed") == 1


def test_it_is_measured_on_the_weights_that_train_and_leaves_no_trace():
    trainer = new_trainer(zoo.build("lfm2"), CPU)
    weights = {path: value.clone() for path, value in trainer.model.state_dict().items()}
    for parameter in trainer.model.parameters():
        nn.init.zeros_(parameter)  # as before a head is loaded
    trainer = new_trainer(trainer.model, CPU)
    trainer.model.load_state_dict(weights)
    assert not trainer.isolation.packs
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


def test_a_table_of_bigrams_counts_as_seeing():
    model = zoo.build("llama")
    model.bigrams = nn.Embedding(97, 64)

    def add_bigrams(_module, inputs, output):
        return output + model.bigrams((inputs[0] + 3 * inputs[0].roll(1, 1)) % 97)

    model.get_input_embeddings().register_forward_hook(add_bigrams)
    assert not new_trainer(model, CPU).isolation.packs


def test_a_model_that_sees_ahead_is_refused():
    config = transformers.BertConfig(**zoo.PLAIN, intermediate_size=64)
    with pytest.raises(UsageError, match="`bert` model sees the tokens that it should predict"):
        new_trainer(transformers.BertLMHeadModel(config), CPU).step([tokens()])
