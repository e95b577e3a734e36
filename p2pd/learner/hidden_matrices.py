"""Which of a model's parameters are hidden matrices, told by their modules and never by their names.

A doubtful parameter is left out: a matrix that is not whitened still learns, only more slowly.
"""

import math
from collections.abc import Iterator

from torch import Tensor, nn

from p2pd.learner.model_state import is_conv1d, memory_of, named_tensors

_TABLES = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_OWNERS_OF_MATRICES = (nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)


Stack = tuple[int, int, int]  # a parameter seen as matrices: how many, and the rows and columns of each


def hidden_matrices(model: nn.Module) -> dict[str, Stack]:
    """The trainable matrices outside the embeddings and the output heads, under each of their paths."""
    tensors = named_tensors(model)
    tables = [layer for layer in _layers(model) if isinstance(_wrapped(layer), _TABLES)]
    outer = {memory_of(leaf) for layer in tables + _heads(model, tables) for leaf in layer.parameters()}
    stacks = {}
    for module in model.modules():
        for leaf in module.parameters(recurse=False):
            shape = _as_matrices(module, leaf)
            if shape and min(shape[1:]) > 1 and leaf.requires_grad and memory_of(leaf) not in outer:
                stacks[memory_of(leaf)] = shape
    return {path: stacks[memory_of(each)] for path, each in tensors.items() if memory_of(each) in stacks}


def _as_matrices(module: nn.Module, leaf: Tensor) -> Stack | None:
    if leaf.ndim < 2 or leaf.numel() == 0:
        return None
    if isinstance(module, _CONVOLUTIONS):
        return module.groups, leaf.shape[0] // module.groups, math.prod(leaf.shape[1:])
    if leaf.ndim == 2 and (isinstance(module, _OWNERS_OF_MATRICES) or is_conv1d(module)):
        return 1, leaf.shape[0], leaf.shape[1]
    # Stacked experts. A bare `[n, width]` or `[1, n, width]` is as often a table of positions.
    if leaf.ndim == 3 and leaf.shape[0] > 1:
        return leaf.shape[0], leaf.shape[1], leaf.shape[2]
    return None


def _wrapped(module: nn.Module) -> nn.Module:
    """The layer inside PEFT's wrappers, which hold its adapters or its trainable copy beside it."""
    children = dict(module.named_children())
    inner = children.get("base_layer", children.get("original_module"))
    return module if inner is None else _wrapped(inner)


def _is_projection(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, *_CONVOLUTIONS)) or is_conv1d(module)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """Tables and projections in the order of their definition. One with its adapters counts as one."""
    if isinstance(_wrapped(module), _TABLES) or _is_projection(_wrapped(module)):
        yield module
    else:
        for child in module.children():
            yield from _layers(child)


def _projections(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in _layers(module) if _is_projection(_wrapped(layer))]


def _last_projection(module: nn.Module) -> list[nn.Module]:
    """With its trainable copy, if PEFT's `modules_to_save` made one of a block that holds it."""
    children = dict(module.named_children())
    if "original_module" in children and "modules_to_save" in children:
        return [module]
    return _projections(module)[-1:]


def _heads(model: nn.Module, tables: list[nn.Module]) -> list[nn.Module]:
    # Asked of the class, because PEFT's models pass on every attribute of the model inside them.
    declaring = [module for module in model.modules() if hasattr(type(module), "get_output_embeddings")]
    heads = [head for module in declaring for head in _declared_heads(module)]
    declared = {part for module in declaring for part in module.modules()}
    projections = _projections(model)
    guessed = _last_projection(model)
    for table in tables:
        # A hidden layer of a table's shape would recur in every block.
        mirrors = [layer for layer in projections if _weight_shape(layer) == _weight_shape(table)]
        guessed += mirrors if len(mirrors) == 1 else []
    return heads + [layer for layer in guessed if layer not in declared]


def _declared_heads(model: nn.Module) -> list[nn.Module]:
    """A Hugging Face model names its output embeddings, and keeps a task's head beside its `base_model`."""
    output = model.get_output_embeddings()  # type: ignore[operator]
    heads = [output] if isinstance(output, nn.Module) else []
    body = getattr(model, "base_model", model)
    if body is not model:
        heads += [
            layer for child in model.children() if child is not body for layer in _last_projection(child)
        ]
    return heads


def _weight_shape(layer: nn.Module) -> tuple[int, ...] | None:
    inner = _wrapped(layer)
    if isinstance(inner, _TABLES):
        return inner.num_embeddings, inner.embedding_dim
    return (inner.out_features, inner.in_features) if isinstance(inner, nn.Linear) else None
