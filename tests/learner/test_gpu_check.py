"""`make gpu-check` itself, and the count that the memory figures come from."""

import importlib.metadata
import json
import subprocess
import sys

import pytest

from benchmarks.gpu import check, part
from benchmarks.gpu.counting import count_ours
from benchmarks.gpu.models import LLAMA_1B, LLAMA_8B
from tests.harness import ROOT, environment

pytestmark = pytest.mark.slow


def report_of(folder, *arguments, code=0):
    command = [sys.executable, "-m", "benchmarks.gpu.check", "--report", folder / "report.md", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment(), check=False)
    report = (folder / "report.md").read_text()
    assert done.returncode == code, report
    return report


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_every_part_passes(tmp_path):
    assert "parts passed and 0 failed" in report_of(tmp_path, "--limit", "1700")


def test_a_part_that_fails_stops_no_other_in_its_process(tmp_path):
    part.main(["swarm-of-no-kind", *check.FAST_PATHS], tmp_path, ["cpu"])
    results = {file.stem: json.loads(file.read_text()) for file in tmp_path.glob("*.result")}
    assert "KeyError" in results.pop("swarm-of-no-kind")["error"]
    assert all("figures" in results[name] for name in check.FAST_PATHS), results
    assert "The gradient of a step, nf4 in fp16" in results["whole-steps"]["figures"]


def test_a_part_that_hangs_stops_no_other_and_each_is_reported(tmp_path):
    running = check.Check(tmp_path, set(check.TITLES), check.LIMIT_S)
    running.run(["stock"], 0)
    running.run(["machine"], 1)
    report = check.report(running, 1)
    assert "1 parts passed and 1 failed" in report
    assert "## The machine: passed" in report
    assert f"| torch | {importlib.metadata.version('torch')} |" in report
    assert "It was stopped after 0 s." in report


def test_the_command_fails_if_a_part_does(tmp_path):
    assert "0 parts passed and 2 failed" in report_of(tmp_path, "--only", "stock", "--limit", "0", code=1)


@pytest.mark.parametrize(
    ("config", "form", "node"),
    [(LLAMA_8B, "nf4", {"gradient_checkpointing": True}), (LLAMA_8B, "awq", {}), (LLAMA_1B, "dense", {})],
    ids=["nf4", "awq", "whole"],
)
def test_the_prediction_is_a_little_above_the_count(config, form, node):
    count, fit = count_ours(config | {"num_hidden_layers": 2}, form, 2, 2048, lora=form != "dense", **node)
    assert 0.99 < fit.footprint.peak_bytes(fit.plan) / count.peak_bytes < 1.2
