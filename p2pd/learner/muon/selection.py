"""Which weights Muon updates. The other trainable ones use AdamW."""

import re
from collections.abc import Iterable

from torch import Tensor, nn

from p2pd.core.errors import UsageError
from p2pd.learner.muon.weights import Weight, plain_name

HEAD_NAMES = {"lm_head", "head", "classifier", "score", "qa_outputs", "embed_out"}
# Position tables and PEFT's embedding adapters are bare parameters, with no module type to go by.
EMBEDDING_NAME = re.compile(r"(^|[._])emb[^.]*$|(^|\.)lora_embedding_")


def hidden_matrices(model: nn.Module, weights: list[Weight]) -> set[str]:
    """Trainable matrices outside the embeddings and the output head, and not tied to either."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    outer = {leaf for module in tables + _heads(model) for leaf in module.parameters()}
    return {
        weight.id
        for weight in weights
        if weight.parameter.requires_grad
        and weight.parameter.ndim == 2
        and outer.isdisjoint(weight.leaves)
        and not any(EMBEDDING_NAME.search(role) for role in weight.roles)
    }


def _heads(model: nn.Module) -> list[nn.Module]:
    modules = dict(model.named_modules())
    heads = [module for path, module in modules.items() if path.rpartition(".")[2] in HEAD_NAMES]
    if hasattr(model, "get_output_embeddings"):
        declared = model.get_output_embeddings()  # type: ignore[operator]
        return heads if declared is None else [*heads, declared]
    linears = [
        path for path, module in modules.items() if isinstance(module, nn.Linear) and "lora_" not in path
    ]
    return heads or [modules[path.removesuffix(".base_layer")] for path in linears[-1:]]


def resolve(selected: Iterable[str | Tensor], weights: list[Weight]) -> set[str]:
    """The ids of the weights that the caller chose, by any role's name or as parameters."""
    by_name = {role: weight for weight in weights for role in weight.roles}
    by_leaf = {id(leaf): weight for weight in weights for leaf in weight.leaves}
    ids = set()
    for choice in [selected] if isinstance(selected, str | Tensor) else selected:
        if isinstance(choice, str):
            name = plain_name(choice)
            weight = by_name.get(name) or by_name.get(name.removeprefix("module."))
        else:
            name, weight = f"A selected {type(choice).__name__}", by_leaf.get(id(choice))
        if weight is None:
            raise UsageError(
                "selected_unknown",
                f"{name} is not a parameter of the model.",
                "Fill `selected` from model.named_parameters(), after sharding.",
            )
        if not weight.parameter.requires_grad:
            raise UsageError(
                "selected_frozen", f"{weight.id} is frozen.", "Unfreeze it, or leave it out of `selected`."
            )
        if weight.parameter.ndim != 2:
            raise UsageError(
                "selected_not_matrix",
                f"{weight.id} has shape {tuple(weight.parameter.shape)}, and Muon needs a matrix.",
                "Leave it out of `selected`, and AdamW updates it.",
            )
        ids.add(weight.id)
    return ids
