"""Several ranks against one. The ranks' side is in rank_scenarios.py."""

import subprocess
import sys

import pytest
import torch

from p2pd.learner.adapters.records import capture, reshard
from tests.harness import ROOT, environment
from tests.learner.rank_scenarios import (
    REPLICATED,
    SKIPPED,
    TRAININGS,
    stepping_down,
    training,
    unpacking,
    whitened_cut,
)
from tests.learner.support import NEEDS_TWO_GPUS, mixed_model, randomize_adapters, tokens
from tests.once import made_once

pytestmark = pytest.mark.slow


class Group:
    def __init__(self, folder, size, kind):
        self.size, self.device = size, torch.device(kind)
        self._results = [
            torch.load(folder / f"results-{rank}.pt", weights_only=False) for rank in range(size)
        ]

    def __getitem__(self, scenario):
        """Its result on each rank."""
        if scenario in SKIPPED:
            pytest.skip("this PyTorch cannot shard a frozen base")
        found = [results.get(scenario, "An earlier scenario failed.") for results in self._results]
        failures = [each for each in found if isinstance(each, str)]
        assert not failures, "\n".join(failures)
        return found


@pytest.fixture(
    scope="module",
    params=[
        (2, "cpu"),
        pytest.param((3, "cpu"), marks=pytest.mark.long),
        pytest.param((2, "cuda"), marks=NEEDS_TWO_GPUS),
    ],
    ids=str,
)
def group(request, tmp_path_factory):
    size, kind = request.param

    def run(folder):
        command = [sys.executable, "-m", "tests.learner.rank_scenarios", folder, str(size), kind]
        subprocess.run(command, cwd=ROOT, env=environment(), check=True)

    return Group(made_once(tmp_path_factory, f"learner-ranks-{size}-{kind}", run), size, kind)


def distance(first, second, paths=None):
    return max(float((first[path].double() - second[path].double()).abs().max()) for path in paths or first)


@pytest.mark.parametrize("name", TRAININGS)
def test_sharded_training_matches_one_rank(group, tmp_path, name):
    alone, ranks = training(name, tmp_path / "base", group.device), group[name]
    trainable = alone["trainable"]
    frozen = alone["before"].keys() - trainable
    # bfloat16 rounds each rank's gradient before they are added. On CUDA, Muon orthogonalises in it too.
    rounded = "16" in name or (name, group.device.type) == ("muon", "cuda")
    # 2**-7 is a quarter of the spacing of bfloat16 values at these losses. CPUs differ in how they round.
    tolerance = 2**-7 if rounded else 1e-5 if group.device.type == "cpu" else 1e-4
    assert distance(alone["before"], alone["after"], trainable) > 1e-3
    for rank in ranks:
        if rounded:  # a gradient near zero may change its sign, and AdamW then takes a whole step
            error, moved = (
                sum((each[path] - alone["after"][path]).abs().sum() for path in trainable)
                for each in (rank["after"], alone["before"])
            )
            assert error < 0.05 * moved
        else:
            assert distance(rank["after"], alone["after"], trainable) < tolerance
        assert rank["loss"] == pytest.approx(alone["loss"], abs=tolerance)
        assert all(torch.equal(rank["after"][path], alone["before"][path]) for path in frozen)
        assert rank["fingerprint"] == alone["fingerprint"]
        assert sum(rank["held"].values()) < 1.1 * sum(alone["held"].values()) / group.size
        for path, value in alone["before"].items():
            assert rank["held"][path] <= -(-len(value) // group.size) * value[0].nbytes


@pytest.mark.parametrize("name", REPLICATED)
def test_replicas_match_one_rank_and_each_other(group, tmp_path, name):
    alone, ranks = training(name, tmp_path / "base", group.device), group[f"replicated-{name}"]
    error, moved = (
        sum((each[path] - alone["after"][path]).abs().sum() for path in alone["trainable"])
        for each in (ranks[0]["after"], alone["before"])
    )
    rounded = name == "fp16" or group.device.type == "cuda"
    assert error < (0.05 if rounded else 1e-3) * moved
    for rank in ranks:
        assert distance(rank["after"], ranks[0]["after"]) == 0
        assert rank["loss"] == pytest.approx(alone["loss"], abs=2**-7 if rounded else 1e-5)


@pytest.mark.parametrize("shard", [False, True])
def test_gradients_are_reduced_once_a_step_and_the_evaluation_is_split(group, shard):
    for number, rank in enumerate(group[f"traffic-{shard}"]):
        of_one_pass, of_three = rank["reductions"]
        assert 0 < of_one_pass == of_three
        assert torch.equal(rank["evaluated"], tokens(6)[number :: group.size])


def test_one_replica_steps_down_alone_and_the_step_is_the_same(group, tmp_path):
    ranks, (_, alone) = group["stepping-down"], stepping_down(tmp_path, group.device)
    assert [rows for rows, _ in ranks] == [4] * (group.size - 1) + [1]
    assert distance(ranks[0][1], alone) < 1e-4


def test_ranks_whiten_whole_matrices_as_one_rank_does(group, tmp_path):
    assert distance(group["whitened"][0], whitened_cut(tmp_path, group.device)) < 0.05


def test_no_rank_holds_the_whole_model_while_loading(group):
    for peak_bytes, whole_bytes in group["loading"]:
        assert 0.9 / group.size < peak_bytes / whole_bytes < 1 / group.size + 0.2


def test_records_are_rank_local_and_restore_on_all_ranks_or_none(group):
    ranks = group["records"]
    (joined,), plain = reshard([rank["own"] for rank in ranks], 1), capture(mixed_model(), "base")
    assert joined.header == plain.header
    assert distance(joined.values, plain.values) == 0
    for number, rank in enumerate(ranks):
        assert (rank["own"].header.rank, rank["own"].header.world_size) == (number, group.size)
        assert (rank["refused"], rank["unchanged"], rank["cast"]) == (
            "wrong_topology",
            True,
            "already_sharded",
        )
        assert distance(rank["restored"], randomize_adapters(mixed_model(), seed=1).state_dict()) == 0


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_restart_goes_on_exactly_where_it_saved(group, optimizer):
    for unbroken, restarted in group[f"resume-{optimizer}"]:
        assert distance(unbroken, restarted) == 0


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_users_ranks_attach_as_one_learner(group, wrapper):
    ranks = group[wrapper]
    start, cut, works = ranks[0]["start"], ranks[0]["cut"], range(1, group.size + 1)
    assert [spec.path for spec in ranks[0]["genesis"].tensors] == sorted(start)
    assert cut["work"] == sum(works)
    assert cut["loss"] == pytest.approx(sum(work * (work - 1) for work in works) / sum(works))
    assert torch.allclose(cut["tensors"]["0.weight"], torch.ones(2, 4))
    head = torch.arange(8.0).view(2, 4)
    for rank in ranks:
        assert torch.allclose(rank["adopted"]["0.weight"], head + 0.5)
        assert rank["evaluated"] == pytest.approx(
            float((start["1.weight"] @ head.sum(1) + start["1.bias"]).sum())
        )
        assert rank["reset"][0] == 1
        assert torch.equal(rank["reset"][1]["0.weight"], head)
        assert (rank["refused"], rank["down"]) == ("tensor_mismatch", True)


def test_ranks_that_unpack_into_unequal_passes_get_the_gradient_of_one(group, tmp_path):
    alone = unpacking(tmp_path, group.device)
    assert alone.abs().max() > 1e-4
    for moment in group["unpacking"]:
        assert torch.allclose(moment, alone, atol=1e-6)
