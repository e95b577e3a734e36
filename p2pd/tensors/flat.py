"""A model's exchanged tensors as one float32 vector."""

from dataclasses import dataclass

import numpy as np

from p2pd.core.errors import P2pdError
from p2pd.tensors.dtypes import Array, cast
from p2pd.tensors.inventory import Inventory, exchanged
from p2pd.tensors.state import Tensors


@dataclass(frozen=True, eq=False)
class Flat:
    """The vector, and the hashes of the model that it came from."""

    values: Array
    schema_hash: str
    layout_hash: str


def flatten(tensors: Tensors, inventory: Inventory) -> Flat:
    count = sum(tensors[spec.path].size for spec in exchanged(inventory.specs))
    flat = Flat(np.empty(count, np.float32), inventory.schema_hash, inventory.layout_hash)
    for path, view in unflatten(flat, inventory).items():
        view[...] = cast(tensors[path], "F32", path)
    return flat


def unflatten(flat: Flat, inventory: Inventory) -> dict[str, Array]:
    """Views of the vector in the shapes of the model that `inventory` lists."""
    specs, counts, values = exchanged(inventory.specs), inventory.counts, np.asarray(flat.values).reshape(-1)
    for reason, expected, actual in (
        ("schema_hash", inventory.schema_hash, flat.schema_hash),
        ("layout_hash", inventory.layout_hash, flat.layout_hash),
        ("value_count", sum(counts[spec.path] for spec in specs), values.size),
    ):
        if expected != actual:
            raise P2pdError(
                reason,
                f"Wrong {reason.replace('_', ' ')}: expected {expected}, actual {actual}.",
                "Restore a vector into the kind of model that it came from.",
            )
    arrays, start = {}, 0
    for spec in specs:
        arrays[spec.path] = values[start : start + counts[spec.path]].reshape(spec.shape)
        start += counts[spec.path]
    return arrays
