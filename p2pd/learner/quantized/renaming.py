"""A quantised checkpoint under the names of the live model."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from p2pd.core.text import printable, size_text
from p2pd.learner.mapping import spilled
from p2pd.learner.quantized.checkpoint import FETCH_AGAIN, Scheme, dequantized, linear_shapes
from p2pd.learner.stored_names import StoredNames

log = logging.getLogger("p2pd")


def under_live_names(model: Any, stored: Mapping[str, Tensor], scheme: Scheme) -> dict[str, Tensor]:
    """A linear layer stays packed. A weight that the model fuses, or holds in another way, becomes dense."""
    names, linear = StoredNames(model), linear_shapes(model)
    dense = dict(stored)
    packed: dict[str, Tensor] = {}
    unpacked = []
    for layer in scheme.layers_in(stored):
        parts = {end: dense.pop(layer + end) for end in scheme.ends if layer + end in dense}
        weight = f"{layer}.weight"
        if names.is_ignored(weight):
            continue
        # One that the model lacks keeps its name, under which it is refused.
        path = names.live_path(weight)
        target = path.removesuffix(".weight") if path else layer
        if path is None or (target in linear and not names.is_converted(weight)):
            packed |= {target + end: value for end, value in parts.items()}
        else:
            dense[weight] = spilled(dequantized(layer, parts, scheme))
            unpacked.append(weight)
    if unpacked:
        log.warning(
            "transformers does not hold `%s` and %d more weights as linear layers of their own, "
            "so they are unpacked from 4 bits, and take %s on every node.",
            printable(unpacked[0], 200),
            len(unpacked) - 1,
            size_text(sum(dense[weight].nbytes for weight in unpacked)),
        )
    return names.to_live(dense, FETCH_AGAIN) | packed
