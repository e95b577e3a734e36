"""Every codec and every kind of merge on inputs long enough for vector instructions, as one hash."""

import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from blake3 import blake3

from p2pd import weights
from p2pd.core.genesis import TensorSpec
from p2pd.core.manifest import MergeSettings
from p2pd.tensors.codecs import CODECS
from p2pd.tensors.exchange import Term, encode_delta, outer_step

SPECS = [TensorSpec(path="w", kind="float", shape=(40_001,), role="trainable")]


def fingerprint():
    rng, hasher = np.random.default_rng(5), blake3()
    rows = np.ldexp(rng.integers(-(2**23), 2**23, (6, 40_001)), rng.integers(-30, -20, (6, 40_001)))
    rows[:, :999] *= rng.integers(0, 2, (6, 999)) * 1e-40  # subnormals, and zeros of both signs
    for dtype in ("float64", "float32", "float16", ml_dtypes.bfloat16):
        base, *others = ({"w": row.astype(dtype)} for row in rows)
        hasher.update(weights.to_bytes(weights.merge(base, [(each, 0.7) for each in others], root_ema=0.9)))
    with tempfile.TemporaryDirectory() as name:
        parent, *cuts = (
            weights.save({"w": r.astype(np.float32)}, Path(name, str(i))) for i, r in enumerate(rows)
        )
        head, spare = Path(name, "head"), Path(name, "spare")
        for codec in CODECS:
            terms = [Term((cut.with_suffix(".delta"),), 1.1 + i, 0.9) for i, cut in enumerate(cuts)]
            for cut, term in zip(cuts, terms, strict=True):
                encode_delta(cut, term.paths[0], SPECS, codec, residual_in=None, residual_out=spare)
            for trim, rule in ((0.0, "mean"), (0.2, "mean"), (0.0, "whitened")):
                settings = MergeSettings(codec=codec, trim=trim, rule=rule)
                outer_step(parent, parent, terms, SPECS, settings, weights_out=head, momentum_out=spare)
                hasher.update(head.read_bytes() + spare.read_bytes())
    return hasher.hexdigest()
