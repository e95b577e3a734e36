"""A plain loop on a convolutional network with BatchNorm. It learns to tell rows from columns."""

import torch
from torch import nn

import p2pd


def images(count, generator):
    """Noise with one bright row (class 0) or column (class 1). Put your own data here."""
    labels = torch.randint(2, (count,), generator=generator)
    pixels = torch.randn(count, 1, 12, 12, generator=generator)
    pixels[torch.arange(count), 0, torch.randint(12, (count,), generator=generator)] += 2
    return torch.where(labels.view(-1, 1, 1, 1) == 1, pixels.mT, pixels), labels


def held_out_loss():
    pixels, labels = images(256, torch.Generator().manual_seed(0))
    model.eval()
    loss = nn.functional.cross_entropy(model(pixels), labels)
    model.train()
    return loss


model = nn.Sequential(
    nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 2)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
own = torch.Generator()
own.seed()  # each node draws other images

with p2pd.attach(model, optimizer=optimizer) as swarm:
    measured = None
    while True:
        if measured != swarm.head:
            measured = swarm.head
            print(f"round {swarm.round}: held-out loss {swarm.evaluate(held_out_loss):.4f}")
        if swarm.finished:
            break
        pixels, labels = images(32, own)
        loss = nn.functional.cross_entropy(model(pixels), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        swarm.step(work=len(labels), loss=loss)
