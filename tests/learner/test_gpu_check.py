"""`make gpu-check` itself, in its quick parts, and the count that the memory figures come from."""

import subprocess
import sys

import pytest

from benchmarks.gpu import check
from benchmarks.gpu.counting import count_ours
from benchmarks.gpu.models import LLAMA_1B, LLAMA_8B
from tests.harness import ROOT, environment

pytestmark = pytest.mark.slow


def test_it_reports_each_part(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu.check", "--report", tmp_path / "report.md"]
    done = subprocess.run([*command, "--only", *check.FAST_PATHS], cwd=ROOT, env=environment(), check=False)
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, report
    assert "5 parts passed and 0 failed" in report
    assert "| The gradient of a step, nf4 in fp16 | " in report


def test_a_part_that_fails_or_hangs_stops_no_other(tmp_path):
    running = check.Check(tmp_path, set(check.TITLES), check.LIMIT_S)
    running.run(["stock"], 0)
    running.devices = ["cuda:99"]
    running.run(["overlap", "machine"], check.LIMIT_S)
    report = check.report(running, 1)
    assert "1 parts passed and 2 failed" in report
    assert "## The machine: passed" in report
    assert "It was stopped after 0 s." in report


@pytest.mark.parametrize(
    ("config", "form", "node"),
    [(LLAMA_8B, "nf4", {"gradient_checkpointing": True}), (LLAMA_8B, "awq", {}), (LLAMA_1B, "dense", {})],
    ids=["nf4", "awq", "whole"],
)
def test_the_prediction_is_a_little_above_the_count(config, form, node):
    count, fit = count_ours(config | {"num_hidden_layers": 2}, form, 2, 2048, lora=form != "dense", **node)
    assert 0.99 < fit.footprint.peak_bytes(fit.plan) / count.peak_bytes < 1.2
