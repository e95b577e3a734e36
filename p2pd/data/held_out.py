"""The rows on which a node measures each head."""

import math
import random
from collections.abc import Sequence
from itertools import islice

import numpy as np

from p2pd.core.records import LOTS
from p2pd.data.dataset import Dataset
from p2pd.data.encoding import Encoder
from p2pd.data.examples import Example
from p2pd.data.mixing import Mix
from p2pd.data.packing import Packer, nothing_to_learn
from p2pd.data.spool import block_characters


def held_out_rows(
    datasets: Sequence[tuple[Dataset, float | None]], encoder: Encoder, rows: int
) -> list[np.ndarray]:
    """Up to `rows` rows and `rows` pairs, from all over the first megabytes.

    Equal examples give equal rows on every node.
    """
    samples = [_shuffled_start(dataset, rows, encoder.length) for dataset, _ in datasets]
    shares = [share for _, share in datasets]
    batches = []
    for of_pairs in (False, True):
        kept = [
            [[each for each in block if each.is_pair == of_pairs] for block in blocks] for blocks in samples
        ]
        mix = Mix([filter(None, blocks) for blocks in kept], shares, [len(blocks) for blocks in kept])
        if len(batch := Packer(mix, encoder, encoder.length, mix.count).take(rows)):
            batches.append(batch)
    if not batches:
        raise nothing_to_learn("the held-out data", encoder.length)
    return batches


def _shuffled_start(dataset: Dataset, rows: int, length: int) -> list[list[Example]]:
    # A split's blocks lie far apart, and to find as many of them would take much longer.
    count = max(math.ceil(LOTS * (dataset.settings.eval_split or 1)), min(2 * rows, LOTS))
    blocks = list(islice(dataset.blocks(block_characters(length)), count))
    random.Random(0).shuffle(blocks)
    return blocks
