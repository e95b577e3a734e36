"""What PyTorch makes of the GPUs, as `probe.py` reports it."""

import subprocess
import sys
from collections.abc import Sequence

from pydantic import ValidationError

from p2pd.core.canonical import Record

_PROBE_TIMEOUT_S = 300  # eight cards without persistence mode take a minute


class Card(Record):
    index: int
    name: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int = 0
    error: str | None = None  # from a kernel


class CudaFindings(Record):
    torch: str
    cuda: str | None = None  # the version that it was built for
    error: str | None = None  # from starting CUDA
    count: int = 0
    cards: tuple[Card, ...] = ()  # those that were asked about


def run_probe(indexes: Sequence[int], known: CudaFindings) -> CudaFindings:
    """Try these GPUs, or all. `known` has the versions, for a probe that dies."""
    command = [sys.executable, "-P", "-m", "p2pd.learner.gpus.probe", *map(str, indexes)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_TIMEOUT_S, check=False)
    except subprocess.TimeoutExpired:
        return known.replace(error=f"it gave no answer in {_PROBE_TIMEOUT_S} s")
    try:
        return CudaFindings.model_validate_json(done.stdout.strip().rpartition("\n")[2])
    except ValidationError:
        last_words = done.stderr.strip().rpartition("\n")[2][:300]
        return known.replace(error=f"its test ended with code {done.returncode}: {last_words}".rstrip(".: "))
