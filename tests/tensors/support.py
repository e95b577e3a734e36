"""Small builders that the tensor tests share."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from p2pd import P2pdError, weights
from p2pd.core.genesis import TensorSpec
from p2pd.tensors.exchange import encode_delta
from p2pd.tensors.recognise import EXTENSIONS

ROOT = Path(__file__).parents[2]
FORMATS = list(EXTENSIONS)
CODECS = ["fp32", "bf16", "int8", "int4", "int2"]

seeded = settings(
    max_examples=25, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def f32(*values):
    return np.array(values, np.float32)


def spec(path, *shape, role="trainable", kind="float", tied_to=None):
    return TensorSpec(path=path, kind=kind, shape=shape, role=role, tied_to=tied_to)


def contents(tensors):
    """Compares bit for bit, as `==` on arrays does not."""
    return {path: (array.dtype.name, array.shape, array.tobytes()) for path, array in tensors.items()}


def safetensors_bytes(table, data=b""):
    """A file with any header at all."""
    text = (table if isinstance(table, str) else json.dumps(table)).encode()
    return len(text).to_bytes(8, "little") + text + data


def write_delta(folder, name, arrays, specs, codec="fp32", residual_in=None):
    source = weights.save(arrays, folder / f"{name}-cut", force=True)
    path, residual = folder / f"{name}-delta", folder / f"{name}-residual"
    encode_delta(source, path, specs, codec, residual_in=residual_in, residual_out=residual)
    return path


@contextmanager
def refused(reason, *words):
    with pytest.raises(P2pdError) as caught:
        yield
    assert caught.value.reason == reason, caught.value
    for word in words:
        assert word in str(caught.value)


def private_bytes():
    status = Path("/proc/self/status")
    if not status.exists():
        pytest.skip("needs Linux's /proc")
    return int(status.read_text().partition("RssAnon:")[2].split()[0]) * 1024
