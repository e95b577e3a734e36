"""Cuts and adopts in a thread, while the weights move on, against those that stop the training."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load
from torch import nn

from p2pd.learner.fast.self_check import SelfCheck, difference
from p2pd.learner.model_state import describe
from p2pd.learner.ranks import Ranks
from p2pd.learner.replica import Replica

NAME = "Overlapping cuts with training"


def can_overlap(check: SelfCheck) -> bool:
    def on_a_small_model() -> float:
        model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 96), nn.Linear(96, 64), nn.Linear(64, 50))
        with TemporaryDirectory() as folder:
            return compare(model.to(check.device), Path(folder))

    return check.passes(NAME, on_a_small_model, torch.float32)


def compare(model: nn.Module, folder: Path) -> float:
    """Two rounds, so that each of the host's two copies has been the reference. It changes `model`."""
    twin = copy.deepcopy(model)
    specs = [spec for spec in describe(model) if spec.role != "frozen"]
    fast, plain = (Replica(each, specs, Ranks(alone=True), whitens=True) for each in (model, twin))

    def train() -> None:
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            step = torch.randn_like(ours)
            ours.data += step
            theirs.data += step

    fast.mark()
    plain.mark()
    with ThreadPoolExecutor(1) as thread:
        for _ in range(2):
            train()
            plain.write_delta(folder / "plain")
            plain.mark()
            writing = thread.submit(fast.snapshot(), folder / "fast")
            train()
            writing.result()
            fast.mark_snapshot()
            head = {spec.path: torch.randn(spec.shape) for spec in specs}
            staging = thread.submit(fast.stage, head)
            train()
            fast.adopt(staging.result())
            plain.adopt(head)
    results = []
    for name, each in (("fast", model), ("plain", twin)):
        cut = load((folder / name).read_bytes())
        results.append([*(cut[spec.path] for spec in specs), *(value.cpu() for value in each.parameters())])
    return difference(*results)
