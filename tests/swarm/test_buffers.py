"""Buffers in a real swarm: BatchNorm statistics and a mask, on nodes of three dtypes."""

import time
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import p2pd
from tests.harness import PATIENCE_S

pytestmark = pytest.mark.slow


class Learner:
    def __init__(self, node, dtype):
        self.dtype, self.input_scale = dtype, 1
        self.model = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 1)).to(dtype)
        self.model.register_buffer("mask", torch.tensor([0, torch.finfo(dtype).min], dtype=dtype))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.swarm = p2pd.attach(self.model, node.home, self.optimizer)

    def step(self):
        inputs = torch.rand(64, 16, dtype=self.dtype)
        loss = (self.model(inputs * self.input_scale) - inputs[:, :1]).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.swarm.step(work=64, loss=loss)


def buffer_warnings(node):
    return [text for text in node.status()["warnings"] if "buffer" in text]


@pytest.mark.parametrize("protocol", [1, 2])
def test_a_node_that_scales_its_inputs_wrongly_is_told_and_in_protocol_2_spoils_nothing(cluster, protocol):
    owner = cluster.found(protocol=protocol, rounds={"window": "0.3s", "min_peers": 3}).start()
    *sound, stray = nodes = [owner, *cluster.grow(2)]
    learners = []

    def train_until(condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline
            for learner in learners:
                learner.step()

    def train_for(rounds):
        last = learners[0].swarm.round + rounds
        train_until(lambda: all(learner.swarm.round >= last for learner in learners))

    with ExitStack() as stack:
        for node, dtype in zip(nodes, (torch.float32, torch.float16, torch.bfloat16), strict=True):
            learners.append(Learner(node, dtype))
            stack.enter_context(learners[-1].swarm)
        train_for(3)
        assert not any(map(buffer_warnings, nodes))
        learners[-1].input_scale = 255
        train_until(lambda: buffer_warnings(stray))
        train_for(3)

        (warning,) = buffer_warnings(stray)
        assert not any(map(buffer_warnings, sound))
        assert all(words in warning for words in ("`0.running_", "inputs are scaled", "Prepare its data"))
        head = load_file(owner.artifact_file(owner.status()["artifact"]))
        assert (head["0.running_var"].max() < 1) == (protocol == 2) == ("protocol 1" not in warning)
        assert head["mask"].tolist() == [0, torch.finfo(torch.float32).min]
        assert [learner.swarm.resets for learner in learners] == [0, 0, 0]
        if protocol == 2:
            learners[-1].input_scale = 1
            train_until(lambda: not buffer_warnings(stray))
