"""A power cut before and after every sync of a real run, and proof that a missing sync would show."""

from dataclasses import replace
from itertools import pairwise

import pytest

from tests.power_loss.disk import DISKS, ROOT, OnlySynced
from tests.power_loss.promises import broken_promises
from tests.power_loss.recorded_run import HOME, TOO_FAR_TO_RECOMPUTE

pytestmark = pytest.mark.slow

NODES = ("founder", "joiner")
ARTIFACTS = f"{HOME}/store/artifacts"


@pytest.mark.parametrize(
    ("node", "disk"),
    [
        ("founder", "only_synced"),
        ("founder", "names_first"),
        ("joiner", "torn"),
        pytest.param("founder", "torn", marks=pytest.mark.long),
        pytest.param("joiner", "only_synced", marks=pytest.mark.long),
        pytest.param("joiner", "names_first", marks=pytest.mark.long),
    ],
)
def test_a_power_cut_at_any_sync_breaks_no_promise(recordings, node, disk, tmp_path):
    problem = next(broken_promises(recordings[node], DISKS[disk], tmp_path), None)

    assert not problem, problem


def artifacts_at(moment):
    """Each file's number, by artifact id."""
    content = moment.cached[ROOT]
    for name in ARTIFACTS.split("/"):
        content = moment.cached[content[name].number] if name in content else {}
    return {name: entry.number for name, entry in content.items()}


@pytest.mark.parametrize("node", NODES)
def test_the_recording_has_whole_rounds_of_every_kind(recordings, node):
    recording = recordings[node]
    promised = [moment.promised for moment in recording.moments]
    rounds = [line["round"] for line in recording.adopted]
    held = [artifacts_at(moment).keys() for moment in recording.moments]
    proposed, recomputed = recording.shared_rounds()

    assert not promised[0].has_home
    assert promised[-1].adoptions == len(rounds)
    assert len({each.cut_work for each in promised}) > 3, "several cuts"
    assert proposed and recomputed
    assert any(later < earlier for earlier, later in pairwise(rounds)), "a rollback"
    assert any(earlier - later for earlier, later in pairwise(held)), "pruning"
    assert (rounds[0] >= TOO_FAR_TO_RECOMPUTE) == (node == "joiner"), "the joiner downloads its first head"


def syncs_of_artifacts(moments):
    numbers = {number for moment in moments for number in artifacts_at(moment).values()}
    return lambda moment: moment.number in numbers


def syncs_of_their_folder(_moments):
    return lambda moment: moment.path == ARTIFACTS


def syncs_of_the_ledger(_moments):
    """Only once the home is made, or it would not even open."""
    return lambda moment: moment.promised.has_home and f"{HOME}/ledger" in (moment.path or "")


@pytest.mark.parametrize(
    ("syncs", "complaint"),
    [
        (syncs_of_artifacts, "The tip's artifact"),
        (syncs_of_their_folder, "The tip's artifact"),
        (syncs_of_the_ledger, "Adopted head"),
        (syncs_of_the_ledger, "Work is lost"),
    ],
)
@pytest.mark.parametrize("node", NODES)
def test_leaving_out_a_kind_of_sync_breaks_a_promise(recordings, node, syncs, complaint, tmp_path):
    moments = recordings[node].moments
    left_out = syncs(moments)
    remaining = [replace(moment, number=None) if left_out(moment) else moment for moment in moments]

    problems = broken_promises(replace(recordings[node], moments=remaining), OnlySynced(), tmp_path)

    assert any(problem.startswith(complaint) for problem in problems)
