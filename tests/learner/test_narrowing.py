"""Models of another dtype than the head's float32."""

import pytest
import torch
from torch import nn

import p2pd

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def masked(dtype, low=None):
    model = nn.Linear(2, 2, bias=False, dtype=dtype)
    model.register_buffer("mask", torch.tensor([0, low or torch.finfo(dtype).min], dtype=dtype))
    model.register_buffer("none", torch.zeros(0, dtype=dtype))
    return model


def next_cut(daemon, swarm):
    daemon.order_cut()
    swarm.step(work=1)
    report = daemon.next_report("cut", "reset")
    assert report["op"] == "cut"
    return report["tensors"]


@pytest.mark.parametrize("joiner", DTYPES, ids=str)
@pytest.mark.parametrize("founder", DTYPES, ids=str)
def test_a_mask_stays_at_each_nodes_own_limit_and_unchanged_in_the_run(daemon, founder, joiner):
    p2pd.attach(masked(founder), daemon.home.path).close()
    model, tip = masked(joiner), daemon.tip()
    with p2pd.attach(model, daemon.home.path) as swarm:
        daemon.order_head(tip)
        swarm.step(work=1)
        assert (swarm.round, model.mask.tolist()) == (1, [0, torch.finfo(joiner).min])
        assert next_cut(daemon, swarm)["mask"].tolist() == tip["mask"].tolist()


@pytest.mark.parametrize("own", [-torch.inf, -1e4])  # what `.half()` leaves, and a script's own choice
def test_a_buffer_saturates_and_only_real_changes_go_back(daemon, own):
    p2pd.attach(masked(torch.float32, -1e9), daemon.home.path).close()
    model = masked(torch.float16, own)
    with p2pd.attach(model, daemon.home.path) as swarm:
        assert model.mask.tolist() == [0, -65504]
        model.mask[0] = 3
        assert next_cut(daemon, swarm)["mask"].tolist() == [3, -1e9]


def test_a_trainable_value_that_does_not_fit_is_refused_by_name(daemon):
    model = masked(torch.float16)
    before = model.weight.clone()
    with p2pd.attach(model, daemon.home.path) as swarm:
        daemon.order_head(daemon.tip() | {"weight": torch.full((2, 2), -1e5)})
        with pytest.raises(p2pd.UsageError, match=r"`weight` reaches 100000, which overflows.*float16"):
            swarm.step(work=1)
    with pytest.raises(p2pd.UsageError, match="Keep that tensor in float32"):
        p2pd.attach(model, daemon.home.path)
    assert model.weight.equal(before)


def test_a_saturated_buffer_that_training_overflows_is_named_and_not_reset_for_ever(daemon):
    p2pd.attach(masked(torch.float32, 1e6), daemon.home.path).close()
    model = masked(torch.float16)
    with p2pd.attach(model, daemon.home.path) as swarm:
        model.mask *= 1.1
        daemon.order_cut()
        with pytest.raises(p2pd.UsageError, match="`mask` reaches 1e"):
            swarm.step(work=1)
