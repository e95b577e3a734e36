import json
import subprocess
import sys

import pytest
import torch

from tests.harness import environment
from tests.muon.scenarios import SCENARIOS

pytestmark = pytest.mark.slow


# Three ranks have unequal shards, and four make a grid of replicas and shards.
@pytest.fixture(scope="module", params=[pytest.param(2, marks=pytest.mark.long), 3, 4], ids="{}-ranks".format)
def launch(request, device, tmp_path_factory):
    """Run every scenario in one group of ranks. Returns each rank's outcomes, and the finished process."""
    size = request.param
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    folder = tmp_path_factory.mktemp("ranks")
    process = subprocess.run(
        [sys.executable, "-m", "tests.muon.scenarios", str(size), device, str(folder)],
        cwd=request.config.rootpath,
        env=environment(),
        capture_output=True,
        text=True,
        timeout=400,
    )
    files = [folder / f"{rank}.json" for rank in range(size)]
    return [json.loads(file.read_text()) if file.exists() else {} for file in files], process


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_every_rank(launch, scenario):
    outcomes, process = launch
    for rank, outcome in enumerate(outcomes):
        assert outcome.get(scenario) == "passed", f"Rank {rank}: {outcome.get(scenario, process.stderr)}"
