import json
import subprocess
import sys
from functools import partial

import pytest
import torch

from tests.harness import ROOT, environment
from tests.muon.scenarios import SCENARIOS
from tests.once import made_once

pytestmark = pytest.mark.slow


def launch(size, device, folder, *scenarios):
    """Run these scenarios, or all, in one group of ranks. Each rank leaves its outcomes in `folder`."""
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    command = [sys.executable, "-m", "tests.muon.scenarios", str(size), device, folder, *scenarios]
    with (folder / "stderr").open("w") as stderr:
        subprocess.run(command, cwd=ROOT, env=environment(), stderr=stderr, timeout=400)


def assert_passed(scenario, size, folder):
    for rank in range(size):
        file = folder / f"{rank}.json"
        outcome = json.loads(file.read_text()).get(scenario) if file.exists() else None
        assert outcome == "passed", f"Rank {rank}: {outcome or (folder / 'stderr').read_text()}"


# Three ranks have unequal shards.
@pytest.fixture(
    scope="module",
    params=[3, *(pytest.param(size, marks=pytest.mark.long) for size in (2, 4))],
    ids="{}-ranks".format,
)
def launched(request, device, tmp_path_factory):
    size = request.param
    return size, made_once(tmp_path_factory, f"muon-ranks-{size}-{device}", partial(launch, size, device))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_every_rank(launched, scenario):
    assert_passed(scenario, *launched)


def test_on_a_grid_of_replicas_and_shards(device, tmp_path):
    scenario = "hybrid_sharding_matches_one_rank_exactly"
    launch(4, device, tmp_path, scenario)
    assert_passed(scenario, 4, tmp_path)
