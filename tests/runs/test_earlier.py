"""Pages, trackers and `peers` on a home that has gone through several runs, with no daemon."""

import errno
import re
import signal
import threading

import pytest

from p2pd.cli.trackers import sender
from p2pd.cli.trackers.command import track
from p2pd.control.messages import PeersReport
from p2pd.core.errors import UsageError
from p2pd.core.membership import Revocations
from p2pd.core.records import Head, SignedGenesis
from p2pd.daemon.runs import changeover
from p2pd.daemon.runs.elsewhere import Elsewhere
from p2pd.daemon.runs.envelopes import RunNetwork
from p2pd.daemon.runs.leaving import leave_run
from p2pd.learner.builtin import process
from p2pd.store.store import Store
from tests.runs.support import command, run_file
from tests.watching.support import MadeUpRun, scalars


def leave(made, name):
    command(made.home.path, "next", run_file(made.home.path.parent, name))
    with Store(made.home) as store:
        leave_run(made.home, store, None, lambda: None)


def go_on(made, name, *losses):
    leave(made, name)
    with Store(made.home) as store:
        made.manifest = store.ledger.manifest()
        made.genesis = made.genesis.replace(run=made.manifest.id)
        made.line = [made.signers[0].head(Head.first(made.genesis, 2))]
        signature = made.home.owner_key().sign(made.genesis.id)
        store.ledger.found(SignedGenesis(genesis=made.genesis, signature=signature), made.line[0])
    for loss in losses:
        made.add_round(loss)


@pytest.fixture
def made(tmp_path):
    return MadeUpRun(tmp_path / "home", ["a", "b"], name="first", rounds={"count": 2}).add_round(9.0)


def losses(made):
    found = scalars(made.home.path / "tensorboard").items()
    return {name.rsplit("-", 2)[0]: [loss for _, loss in curves["train/loss"]] for name, curves in found}


def test_a_report_lays_one_homes_runs_over_each_other(made, tmp_path):
    go_on(made.add_round(8.0), "second", 7.0, 6.0)
    go_on(made, "third", 5.0)
    command(made.home.path, "next", run_file(tmp_path, "queued"))

    def columns(*names):
        command(made.home.path, "report", tmp_path / "out.html", "--force", *(f"--run={n}" for n in names))
        page = (tmp_path / "out.html").read_text()
        last = re.search(r"Last training loss</td>(.*?)</tr>", page)[1]
        return re.findall(r"<th><span [^>]*>(.*?)<", page), list(map(float, re.findall(r"[\d.]+", last)))

    assert columns("3", "first", "1") == (["3. third", "1. first"], [5, 8])
    assert columns("all") == (["3. third", "2. second", "1. first"], [5, 6, 8])
    with pytest.raises(UsageError, match="only queued"):
        columns("1", "queued")


def follow(made, monkeypatch, steps, **options):
    """`p2pd track --follow`, with one of `steps` in place of each wait."""

    class Waits(threading.Event):
        def wait(self, _timeout):
            steps.pop(0)() if steps else self.set()
            return self.is_set()

    monkeypatch.setattr(sender, "threading", type("Threading", (), {"Event": Waits}))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(process, "start_parent_watchdog", lambda: None)
    track(follow=True, home=made.home.path, **options)


def test_a_tracker_that_follows_misses_no_round_of_runs_that_pass_between_two_looks(made, monkeypatch):
    def two_changes():
        go_on(made.add_round(8.0), "second", 7.0, 6.0)
        go_on(made, "third", 5.0)

    follow(made, monkeypatch, [two_changes, lambda: made.add_round(4.0), lambda: leave(made, "fourth")])
    assert losses(made) == {"first": [9, 8], "second-run2": [7, 6], "third-run3": [5, 4]}


def test_the_daemons_tracker_sends_what_it_owes_of_earlier_runs_once(made, monkeypatch):
    command(made.home.path, "track")
    go_on(made.add_round(8.0), "second", 7.0, 6.0)
    command(made.home.path, "track", "--run", "first")
    assert losses(made) == {"first": [9, 8]}
    files = set(made.home.path.glob("tensorboard/first-*/events*"))
    go_on(made, "third", 5.0)
    follow(made, monkeypatch, [], supervised=True)
    assert losses(made) == {"first": [9, 8], "second-run2": [7, 6], "third-run3": [5]}
    assert set(made.home.path.glob("tensorboard/first-*/events*")) == files


def test_the_last_runs_trainers_stay_listed_unless_revoked(made):
    leave(made.add_round(8.0), "second")
    network = RunNetwork.__new__(RunNetwork)
    with Store(made.home) as store:
        elsewhere = Elsewhere(made.home, store, network)
    (peer,) = elsewhere.added_to(PeersReport(peers=()), None).peers
    assert (peer.name, peer.state, peer.other_run, peer.connected) == ("b", "other_run", 1, False)
    network.revoked = Revocations(peers=frozenset([peer.peer_id]))
    assert elsewhere.added_to(PeersReport(peers=()), None).peers == ()


def test_a_full_disk_puts_a_runs_founding_off_and_does_not_fail_it(made, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    leave(made.add_round(8.0), "second")
    monkeypatch.setattr(changeover, "carry_revocations", no_room)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    change = changeover.Changeover(made.home)
    with Store(made.home) as store:
        change.open_run(store)
    assert change.founding_failure is None and "will try again" in change.trouble and change.must_wait
