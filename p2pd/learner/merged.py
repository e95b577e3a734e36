"""`export --merged`: an adapter added into its base, as a dense model."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from p2pd.learner.export import Export
from p2pd.learner.head_model import head_model
from p2pd.learner.model_state import is_conv1d
from p2pd.learner.quantized.linear import QuantizedLinear
from p2pd.learner.torch_state import to_tensors


def export_merged(export: Export, folder: Path) -> None:
    """Write the transformers model inside the head's PEFT model, dense, and computing the same."""
    model = head_model(export.files)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            model.set_submodule(path, _dense(layer))
        elif path.endswith(".base_layer") and isinstance(layer, nn.Linear | nn.Embedding):
            # Merging into a tied weight would change its other role too.
            layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    model = model.merge_and_unload()
    _transpose_back(model)
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    export.transformers_model(folder, to_tensors(model), {"tie_word_embeddings": tied})


def _dense(layer: QuantizedLinear) -> nn.Linear:
    dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    dense.weight = nn.Parameter(layer.dense().float().contiguous(), requires_grad=False)
    dense.bias = layer.bias
    return dense


def _transpose_back(model: Any) -> None:
    """Quantising turned GPT-2's `Conv1D` layers, which store `[in, out]`, into linear ones."""
    with torch.device("meta"):
        stock = type(model)(model.config)
    for path, layer in stock.named_modules():
        if is_conv1d(layer) and isinstance(own := model.get_submodule(path), nn.Linear):
            layer.weight, layer.bias = nn.Parameter(own.weight.detach().T.contiguous()), own.bias
            model.set_submodule(path, layer)
