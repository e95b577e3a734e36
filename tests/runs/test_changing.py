"""Daemons that go on from run to run, with learners that need no torch."""

import json
import os
import signal

import pytest

from p2pd.core.errors import P2pdError
from p2pd.core.home import Home
from p2pd.core.training_packages import TRAINING_PACKAGES
from p2pd.store.store import Store
from tests.containers.support import children, up
from tests.harness import PATIENCE_S, finish, until
from tests.runs.dying_daemon import POINTS
from tests.runs.support import SCRIPT, command, finished, run_file, runs, warned

pytestmark = pytest.mark.slow

SHORT = {"window": "0.2s", "count": 2}
WITHOUT_TORCH = f"import sys; sys.modules.update(dict.fromkeys({TRAINING_PACKAGES}))"
LIGHT = ("-c", f"{WITHOUT_TORCH}; from p2pd.cli.main import main; main()")


def last_weights(node, run):
    """The id of the file, which has just been re-hashed."""
    with Store(Home(node.home).at_run(str(run))) as store:
        return store.head_files().descriptor.id


def test_followers_go_on_others_wait_and_revocations_carry_over(cluster, tmp_path):
    owner = cluster.found(*SCRIPT, rounds=SHORT).start()
    hub = cluster.join("--follow").start(launcher=LIGHT)
    asked = cluster.join("--name", "bo\x1b[2Jb").start()
    finish([owner, hub, asked])
    outcast = cluster.join("--follow")
    command(owner.home, "revoke", outcast.peer_id)
    asked.stop()
    command(owner.home, "amend", "--count", "8")
    command(owner.home, "next", run_file(tmp_path, "second", start={}), run_file(tmp_path, "third"))
    for node in (owner, hub):
        finished(node, 3)
    finish([owner, hub])
    listed = runs(owner.home)
    assert [(run["number"], run["name"], run["state"], run["here"]) for run in listed] == [
        (1, "test", "finished", "kept"),
        (2, "second", "finished", "kept"),
        (3, "third", "finished", "present"),
    ]
    second = json.loads(command(owner.home, "heads", "--run", "second", "--json"))
    assert second[0]["artifact"] == listed[0]["artifact"] == last_weights(owner, 1)
    assert owner.heads()[0]["artifact"] != listed[1]["artifact"]
    command(owner.home, "report", tmp_path / "first.html", "--run", "1")
    assert listed[0]["artifact"] in (tmp_path / "first.html").read_text()

    # It stays in run 1, and gets that one's end from nodes that have left it.
    asked.start().wait(lambda status: status["head"] == listed[0]["head"], "the first run's last head")
    assert warned(asked, "gone on to run 3 (third)")["run_number"] == 1
    assert "\x1b" not in "".join(warned(owner, "waits for its operator")["warnings"])
    (seen,) = [peer for peer in owner.peers() if peer["peer_id"] == asked.peer_id]
    assert (seen["state"], seen["other_run"]) == ("other_run", 1)
    assert "Accepted run 3" in command(asked.home, "next")
    finished(asked, 3)
    finish([owner, asked])
    assert [run["here"] for run in runs(asked.home)] == ["kept", "missed", "present"]
    assert [run["head"] for run in runs(asked.home)[:2]] == [run["head"] for run in listed[:2]]
    owner.wait(lambda status: not any("operator" in each for each in status["warnings"]), "the news")

    warned(outcast.start(), "revoked")
    with Store(Home(asked.home)) as store:
        assert [each.amendment.revoke_peer for each in store.ledger.amendments()] == [outcast.peer_id]
    assert json.loads(command(hub.home, "verify", "--json"))["ok"]


@pytest.mark.long
def test_a_late_joiner_lands_in_the_run_that_is_on_and_ports_stay(cluster, tmp_path):
    owner = cluster.found(*SCRIPT, rounds=SHORT).start()
    owner.configure(listen=["127.0.0.1:0"])
    owner.stop()
    addresses = owner.start(wait=False).wait(bool)["addresses"]
    command(owner.home, "next", run_file(tmp_path, "second"))
    assert "Round 2" in owner.cli("wait").stdout
    last = owner.status()
    assert (last["run_number"], last["state"], last["addresses"]) == (2, "finished", addresses)

    late = cluster.join().start()
    assert finished(late, 2)["head"] == last["head"]
    assert [run["here"] for run in runs(late.home)] == ["missed", "present"]
    command(owner.home, "next", run_file(tmp_path, "third"))
    finished(owner, 3)
    assert warned(late, "gone on to run 3")["run_number"] == 2


@pytest.mark.parametrize(
    "points", [["committing"], pytest.param(list(POINTS), marks=pytest.mark.long)], ids=["one", "each"]
)
def test_a_crash_at_any_point_of_a_change_loses_neither_run(cluster, tmp_path, points):
    owner = cluster.found(*SCRIPT, rounds=SHORT)
    command(owner.home, "next", run_file(tmp_path, "second", start={"run": 1}))
    ends = set()
    for point in points:
        owner.start(wait=False, launcher=("-m", "tests.runs.dying_daemon", point))
        assert owner.daemon.wait(PATIENCE_S) == -signal.SIGKILL, owner.log()
        first, second = runs(owner.home)
        assert (first["state"], first["round"]) == ("finished", 2)
        assert second["here"] == ("present" if point == "committed" else "will_follow")
        ends |= {first["artifact"], last_weights(owner, 1)}

    finished(owner.start(), 2)
    assert ends == {owner.heads()[0]["artifact"]}
    assert [path.name for path in (owner.home / "runs").iterdir()] == ["1.sqlite"]


@pytest.mark.long
def test_a_full_disk_or_a_signal_during_a_change(cluster, tmp_path):
    owner = cluster.found(*SCRIPT, rounds=SHORT)
    command(owner.home, "next", run_file(tmp_path, "second"))
    owner.start(launcher=("-m", "tests.runs.dying_daemon", "full"))
    assert warned(owner, "No space left")["run_number"] == 1
    assert "No space left" in until(lambda: runs(owner.home)[0]["absent"])[0]["problem"]
    owner.stop()

    owner.start(wait=False, launcher=("-m", "tests.runs.dying_daemon", "terminated"))
    assert owner.daemon.wait(PATIENCE_S) == 0, owner.log()
    assert [run["here"] for run in runs(owner.home)] == ["kept", "present"]


def test_an_earlier_run_outlasts_any_budget_until_it_is_removed(cluster, tmp_path):
    owner = cluster.found(*SCRIPT, rounds=SHORT)
    owner.configure(disk_budget="1kB")
    command(owner.home, "next", run_file(tmp_path, "second", rounds={"window": "0.2s", "count": 3}))
    finished(owner.start(), 2)
    first = runs(owner.home)[0]
    earlier = json.loads(command(owner.home, "heads", "--run", "previous", "--json"))
    until(lambda: not owner.artifact_file(earlier[1]["artifact"]).exists(), "pruning")
    used_bytes = warned(owner, "runs --remove")["disk"]["used_bytes"]
    assert last_weights(owner, 1) == first["artifact"]
    assert used_bytes > first["kept_bytes"] >= owner.artifact_file(first["artifact"]).stat().st_size

    command(owner.home, "runs", "--remove", "test")
    until(lambda: not owner.artifact_file(first["artifact"]).exists(), "the removal")
    assert runs(owner.home)[0] == first | {"here": "removed", "kept_bytes": 0}
    with pytest.raises(P2pdError, match="no longer holds"):
        last_weights(owner, 1)


@pytest.mark.long
def test_a_pause_holds_in_the_next_run_and_a_dead_trainer_stays_listed(cluster, tmp_path):
    owner = cluster.found(*SCRIPT, rounds=SHORT | {"min_peers": 3}).start()
    resting, dying = (cluster.join("--follow", "--name", name, *SCRIPT).start() for name in ("rests", "dies"))
    finish([owner, resting, dying])
    command(resting.home, "pause")
    dying.kill()
    command(owner.home, "next", run_file(tmp_path, "second", rounds={"window": "0.2s"}))
    paused = resting.wait(lambda s: s["run_number"] == 2 and (s["round"] or 0) >= 3, "run 2")
    assert (paused["state"], paused["work"]["cut"]) == ("paused", 0)
    (dead,) = [peer for peer in owner.peers() if peer["name"] == "dies"]
    assert (dead["state"], dead["other_run"]) == ("gone", 1) and dead["last_seen_s"] > 0
    assert "1 gone (dies)" in command(owner.home, "status")
    command(resting.home, "resume")
    resting.wait(lambda status: status["work"]["merged"], "its work")


@pytest.mark.long
def test_a_batch_job_follows_to_the_last_run_and_stays_deaf_to_slurms_signal(cluster, tmp_path):
    owner = cluster.found(*SCRIPT, rounds=SHORT).start()
    variables = {"P2PD_FOLLOW": "true", "P2PD_UNTIL_FINISHED": "true", "SLURM_JOB_ID": "1"}
    job = up(cluster.node(), P2PD_TOKEN=owner.cli("invite").stdout.strip(), **variables)
    until(lambda: job.events("started"), "the daemon")
    job.wait_round(0)
    command(owner.home, "next", run_file(tmp_path, "second", rounds={"window": "0.2s"}))
    job.wait(lambda status: status["run_number"] == 2 and status["round"], "run 2")
    os.kill(children(job.daemon.pid)[0], signal.SIGTERM)
    job.wait_round(owner.status()["round"] + 3)
    assert not job.events("stopping")
    command(owner.home, "finish")
    assert job.daemon.wait(PATIENCE_S) == 0, job.log()
    assert runs(job.home)[1]["head"] == finished(owner, 2)["head"]
