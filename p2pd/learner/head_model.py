"""A home's head as a model to compute with, outside any run."""

from typing import Any

import torch

from p2pd.core.errors import UsageError
from p2pd.learner.builtin.placement import place
from p2pd.learner.torch_state import assign
from p2pd.store.store import HeadFiles
from p2pd.tensors.safetensors_file import read_file


def head_model(files: HeadFiles, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Any:
    """The built-in learner's model at that head. `dtype` is that of its frozen tensors."""
    from p2pd.learner.builtin.models import run_model

    if "config.json" not in files.base:
        raise UsageError(
            "no_base",
            "This run was founded by an attached script, so its nodes do not hold the architecture.",
            "Export it as it is, and load that into your own model.",
        )
    model = run_model(files.genesis, files.base)
    place(model, torch.device(device), dtype)
    assign(model, read_file(files.weights))
    return model.eval()
