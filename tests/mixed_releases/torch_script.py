"""A user's training script, on the public API alone. Its arguments are a home, and a folder for results."""

import json
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import p2pd

home, results = map(Path, sys.argv[1:])
torch.manual_seed(0)
model = nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
held_out = torch.randn(256, 16)


def loss_on(inputs):
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


with p2pd.attach(model, home, optimizer) as swarm:
    measured = None
    while not swarm.finished:
        if measured != swarm.head:
            measured = swarm.head
            swarm.evaluate(lambda: loss_on(held_out), "fixed")
        loss = loss_on(torch.randn(8, 16))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        swarm.step(work=8, loss=loss)
        time.sleep(0.02)  # leaves the CPU to the daemon, as a step on a GPU does

save_file(model.state_dict(), results / "model.safetensors")
seen = {"library": p2pd.__file__, "head": swarm.head, "round": swarm.round, "resets": swarm.resets}
(results / "seen.json").write_text(json.dumps(seen))
