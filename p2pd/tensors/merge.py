"""The weighted merge of whole models, and the root EMA. The daemon's rounds use the same kernel."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cmp_to_key, partial
from pathlib import Path

import numpy as np

from p2pd.core.errors import P2pdError, UsageError
from p2pd.tensors.codecs import source_of
from p2pd.tensors.compare import byte_order
from p2pd.tensors.container import about
from p2pd.tensors.delta import is_packed
from p2pd.tensors.dtypes import Array, Progress, kind_of
from p2pd.tensors.inventory import Inventory, require_same
from p2pd.tensors.kernel import Part, Rule, TensorMerge, run_merge
from p2pd.tensors.quantized import packed_paths
from p2pd.tensors.safetensors_file import Writer
from p2pd.tensors.state import Tensors

MAX_WEIGHT = 1e100  # so that no weighted sum of float32 values overflows

Weighted = tuple[Tensors, float]
_Put = Callable[[str, Array, int], None]  # takes a path, finished values and their first index


def require_weight(weight: float) -> None:
    if not (math.isfinite(weight) and 0 <= weight < MAX_WEIGHT):
        raise UsageError(
            "bad_weight",
            f"A candidate has the weight {weight}.",
            f"Give one of 0 or more, and below {MAX_WEIGHT:g}.",
        )


def require_decay(decay: float) -> None:
    if not 0 <= decay <= 1:
        raise UsageError("bad_root_ema", f"The root EMA is {decay}.", "Give one from 0 to 1.")


def require_fit(base: Tensors, candidate: Tensors) -> None:
    if is_packed(base.metadata) or is_packed(candidate.metadata):
        raise P2pdError(
            "packed_delta",
            "The base or this candidate is a run's packed delta, and no model.",
            "Merge heads, which `p2pd export` writes.",
        )
    require_same(Inventory.of(base).specs, Inventory.of(candidate).specs, roles=False)
    for alias, path in base.ties.items():
        if byte_order(candidate[alias], candidate[path]):
            raise P2pdError(
                "tensor_mismatch",
                f"{alias} is tied to {path} in the base, but they differ here.",
                "Tie them in every model, or in none.",
            )
    # Mean scales under the base's packed values would be a model that nobody trained.
    for path in packed_paths(base):
        if byte_order(base[path], candidate[path]):
            raise P2pdError(
                "quantized_weight",
                f"{path} is part of a quantised weight, and differs from the base's.",
                "Merge the dense models or their adapters, and quantise the result.",
            )


def _without_origin(metadata: Mapping[str, str]) -> dict[str, str]:
    """`p2pd export` notes which head a file holds, and a merge no longer holds that one."""
    origin = ("head", "round") if {"head", "round"} <= metadata.keys() else ()
    return {key: text for key, text in metadata.items() if key not in origin}


def _canonical(paths: Sequence[str], first: Weighted, second: Weighted) -> int:
    """Sums round by their order, so it comes from the candidates themselves: weight, then bytes."""
    if first[1] != second[1]:
        return -1 if first[1] < second[1] else 1
    return next((order for path in paths if (order := byte_order(first[0][path], second[0][path]))), 0)


class Merge:
    """A checked merge, ready to run. Making it changes nothing."""

    def __init__(self, base: Tensors, candidates: Sequence[Weighted], root_ema: float = 1.0) -> None:
        require_decay(root_ema)
        for number, (candidate, weight) in enumerate(candidates, 1):
            require_weight(weight)
            if weight:
                with about(f"Candidate {number}"):
                    require_fit(base, candidate)
        self._base, self._rule = base, Rule(root_ema)
        self._floats = [entry.path for entry in base.entries if kind_of(entry.dtype) == "float"]
        counted = [(candidate, float(weight)) for candidate, weight in candidates if weight and root_ema]
        self._candidates = sorted(counted, key=cmp_to_key(partial(_canonical, self._floats)))
        self._metadata = _without_origin(base.metadata) if counted else base.metadata

    def to_memory(self, *, threads: int | None = None) -> Tensors:
        result = {path: np.empty_like(array) for path, array in self._base.stored.items()}

        def put(path: str, values: Array, start: int) -> None:
            result[path].reshape(-1)[start : start + values.size] = values

        self._run(put, threads, None)
        return Tensors(result, self._base.ties, self._metadata)

    def to_file(self, path: Path, *, threads: int | None = None, progress: Progress | None = None) -> None:
        """Write safetensors, with bounded private memory."""
        with Writer(path, self._base.entries, self._base.ties, self._metadata) as writer:
            self._run(writer.put, threads, progress)

    def _run(self, put: _Put, threads: int | None, progress: Progress | None) -> None:
        jobs, floats = [], set(self._floats)
        for path, array in self._base.stored.items():
            # What no candidate changed is copied, so a constant mask of -inf survives.
            if path in floats and any(byte_order(array, each[path]) for each, _ in self._candidates):
                parts = [Part([source_of(each[path])], weight) for each, weight in self._candidates]
                jobs.append(TensorMerge(path, "weights", array.reshape(-1), parts, partial(put, path)))
                continue
            put(path, array.reshape(-1), 0)
            if progress:
                progress(array.size)
        run_merge(jobs, self._rule, threads=threads, progress=progress)
