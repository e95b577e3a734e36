"""One release's commands on the other's daemon, as between upgrading a package and restarting its service."""

import json

import pytest
from safetensors.numpy import load_file

from tests.containers.support import NO_SOCKETS
from tests.mixed_releases.support import WINDOW, assert_one_history, chain, train_to

pytestmark = pytest.mark.slow
ROUNDS = 3
STEADY_STATUS = ("peer_id", "version", "run", "addresses", "state", "round", "head", "artifact", "work")


def fields(report, prefix=""):
    """The path of every field, through lists and objects."""
    if isinstance(report, list):
        return set().union(*(fields(item, prefix) for item in report))
    if isinstance(report, dict):
        nested = (fields(value, f"{prefix}{name}.") for name, value in report.items())
        return {prefix + name for name in report}.union(*nested)
    return set()


def events(release, node):
    lines = release.cli(node, "events", "--json", "--limit", 4000).stdout.splitlines()
    return [json.loads(line) for line in lines]


def test_commands_report_on_and_steer_the_other_releases_daemon(cluster, pair, old, new, tmp_path):
    daemon, commands = pair
    owner = daemon.found(cluster, rounds={"window": WINDOW, "count": ROUNDS, "min_peers": 2})
    owner.configure(upload_limit="1MB/s", download_limit="1MB/s")  # or `ping` floods the link for seconds
    token = commands.cli(owner.start(), "invite", "--name", "guest", "--expires", "1d").stdout.strip()
    member = commands.join(cluster, token=token).start()
    nodes = owner, member
    train_to(ROUNDS, nodes)
    last = owner.wait(
        lambda status: status["learner"]["state"] == "none" and not status["transfers"], "quiet"
    )

    def by_both(*args):
        """What the old command prints and what the new one does, which may have more fields."""
        reports = old.json(owner, *args), new.json(owner, *args)
        assert fields(reports[0]) <= fields(reports[1]), args
        return reports

    for status in by_both("status"):
        assert [status[name] for name in STEADY_STATUS] == [last[name] for name in STEADY_STATUS]
    assert last["head"][:8] in commands.cli(owner, "status").stdout
    for heads in by_both("heads"):
        assert chain(heads) == chain(member.heads())
    for (peer,) in by_both("peers"):
        assert (peer["peer_id"], peer["refusals"]) == (member.peer_id, {})
        assert 0 < peer["work_share"] < 1
    for audit in by_both("verify"):
        assert (audit["ok"], audit["heads"]) == (True, ROUNDS + 1)
    earlier, later = events(old, owner), events(new, owner)
    assert earlier
    for then, now in zip(earlier, later[: len(earlier)], strict=True):
        assert then.items() <= now.items()

    assert "Connected" in commands.cli(owner, "connect", member.status()["addresses"][0]).stdout
    for ping in by_both("ping", member.peer_id, "--count", 2):
        assert (ping["peer_id"], len(ping["rtts_s"])) == (member.peer_id, 2)
        assert min(ping["upload_bytes_per_s"], ping["download_bytes_per_s"]) > 0

    assert last["artifact"] in commands.cli(owner, "wait").stdout
    commands.cli(owner, "report", tmp_path / "report.html")
    assert member.peer_id[-8:] in (tmp_path / "report.html").read_text()
    commands.cli(owner, "export", tmp_path / "out")
    exported = load_file(tmp_path / "out/model.safetensors")
    assert exported["w"].tolist() == load_file(owner.artifact_file(last["artifact"]))["w"].tolist()
    commands.cli(owner, "pin", ROUNDS)
    assert [head["round"] for head in owner.heads() if head["pinned"]] == [ROUNDS]

    commands.cli(owner, "amend", "--count", ROUNDS + 2)
    commands.cli(owner, "rollback", ROUNDS - 1)
    member.wait(lambda status: status["epoch"] == 1, "the rollback")
    learner = owner.learn()
    owner.wait(lambda status: status["learner"]["state"] == "attached", "the learner")
    commands.cli(owner, "pause")
    owner.wait_state("paused")
    commands.cli(owner, "resume")
    owner.wait(lambda status: status["state"] != "paused", "training to go on")
    learner.kill()
    learner.wait()
    owner.wait(lambda status: status["learner"]["state"] == "none", "the learner to leave")
    assert train_to(ROUNDS + 2, nodes)["epoch"] == 1
    assert_one_history(nodes)

    commands.cli(owner, "revoke", "guest")
    owner.wait(lambda status: status["peers"] == 0, "the guest to be shut out")
    for invites in by_both("invites"):
        (invite,) = [each for each in invites if each["name"] == "guest"]
        assert invite["state"] == "revoked"
        assert [each["peer_id"] for each in invite["members"]] == [member.peer_id]


def test_old_commands_find_a_new_daemon_whose_home_can_hold_no_socket(cluster, old, new):
    node = new.found(cluster).start(launcher=("-c", NO_SOCKETS))
    assert (node.home / "control.sock").is_symlink()
    assert old.json(node, "status")["peer_id"] == node.peer_id
    assert f"process {node.daemon.pid}" in old.cli(node, "run", check=False).stderr
    node.stop()
