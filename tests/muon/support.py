"""A small model and assertions shared by the one-rank and the multi-rank tests."""

import io
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from p2pd.core.errors import P2pdError
from p2pd.learner.ranks import local

MIXES_DTYPES = hasattr(torch.Tensor, "grad_dtype")


class Net(nn.Module):
    """Odd sizes leave uneven shards, and the one row of `down` leaves empty ones."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 10)
        self.tall = nn.Linear(10, 67)
        self.wide = nn.Linear(67, 10, bias=False)
        self.down = nn.Linear(10, 1)
        self.up = nn.Linear(1, 10, bias=False)
        self.frozen = nn.Linear(10, 10, bias=False).requires_grad_(False)
        self.head = nn.Linear(10, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.embed(tokens)
        hidden = hidden + self.wide(self.tall(hidden).tanh())
        return self.head(self.frozen(hidden) + self.up(self.down(hidden)))


HIDDEN = ["down.weight", "tall.weight", "up.weight", "wide.weight"]


def net(device, dtype=torch.float32):
    torch.manual_seed(0)
    return Net().to(device, dtype)


def loss_of(model, device):
    tokens = torch.arange(11, device=device)
    return nn.functional.cross_entropy(model(tokens).float(), tokens.roll(1))


def like(parameter, whole):
    whole = whole.to(parameter.device)
    if isinstance(parameter, DTensor):
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return whole


def give_gradients(model, seed=0, dtype=None):
    """The same whole gradients however the model is sharded."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            whole = torch.randn(parameter.shape, generator=generator).to(dtype or parameter.dtype)
            if whole.dtype != parameter.dtype and not MIXES_DTYPES:
                pytest.skip("in this PyTorch a gradient has its parameter's dtype")
            parameter.grad_dtype = None
            parameter.grad = like(parameter, whole)


def run(model, optimizer, seeds, dtype=None):
    for seed in seeds:
        give_gradients(model, seed, dtype)
        optimizer.step()


def values(model):
    """Whole copies of the parameters. This is a collective on a sharded model."""
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach().clone() for p in model.parameters()]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def through_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


@contextmanager
def refused(reason, naming=""):
    with pytest.raises(P2pdError) as caught:
        yield
    assert caught.value.reason == reason, caught.value
    assert naming in caught.value.message, caught.value
    assert caught.value.remedy


@contextmanager
def untouched(model, optimizer):
    def snapshot():
        state = through_file(optimizer.state_dict())
        return [local(p).detach().clone() for p in model.parameters()], state.pop("state"), repr(state)

    before = snapshot()
    yield
    after = snapshot()
    assert_equal(after[:2], before[:2])
    assert after[2] == before[2]
