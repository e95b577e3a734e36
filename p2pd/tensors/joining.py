"""Joining two branches: the weighted mean of their tips' tensors, and how far apart those are."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from p2pd.core.genesis import TensorSpec
from p2pd.tensors.codecs import source_of
from p2pd.tensors.dtypes import spans
from p2pd.tensors.kernel import Part, Rule, TensorMerge, run_merge
from p2pd.tensors.run_files import float32_entries, open_float32
from p2pd.tensors.safetensors_file import Writer


def distance(one: Path, other: Path, specs: Sequence[TensorSpec]) -> float:
    """Between the trainable tensors of two heads' weights."""
    ones, others = open_float32(one, specs), open_float32(other, specs)
    squares = []
    for path in (spec.path for spec in specs if spec.role == "trainable"):
        for start, stop in spans(ones[path].size):
            apart = ones[path][start:stop].astype(np.float64) - others[path][start:stop]
            squares.append(source_of(apart).squares(0, apart.size))
    return math.sqrt(math.fsum(squares))


def weighted_mean(sides: Sequence[tuple[Path, int]], out: Path, specs: Sequence[TensorSpec]) -> None:
    """Of float32 files, each with its weight. A value on which all agree stays as it is."""
    opened = [(open_float32(path, specs), float(weight)) for path, weight in sides]
    with Writer(out, float32_entries(specs)) as writer:
        jobs = []
        for path in (spec.path for spec in specs):
            parts = [Part([source_of(arrays[path])], weight) for arrays, weight in opened]
            jobs.append(TensorMerge(path, "weights", opened[0][0][path], parts, partial(writer.put, path)))
        run_merge(jobs, Rule())
