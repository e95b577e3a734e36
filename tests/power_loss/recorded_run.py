"""One short run of two real nodes, each on a recorded disk, from `p2pd init` to a clean stop."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import tomli_w

from p2pd.control.messages import Done, Pause, Resume
from p2pd.core.text import short
from p2pd.store.artifacts import MIN_WORKING_BYTES
from tests.harness import LOOPBACK, Cluster, until
from tests.power_loss.recorder import Recorder, build_library

HOME = "state/home"  # on its disk; p2pd makes both folders
TOO_FAR_TO_RECOMPUTE = 4  # rounds


class Promised(NamedTuple):
    """What a node has told its user so far."""

    has_home: bool
    adoptions: int
    cut_work: int


@dataclass(frozen=True)
class Recording:
    peer: str  # as the log shortens it
    adopted: list  # the log's lines, from the whole run
    moments: list

    def shared_rounds(self):
        """How many heads with both nodes' work it proposed, and how many it recomputed."""
        proposers = [line["proposer"] for line in self.adopted if line["authors"] == 2]
        proposed = proposers.count(self.peer)
        return proposed, len(proposers) - proposed


class RecordedNode:
    """Owns a node and the recorder of its disk."""

    def __init__(self, cluster, name, library):
        self._has_home = False
        self.recorder = Recorder(cluster.folder / name, library, self._promised)
        self.node = cluster.node(f"{name}/{HOME}", self.recorder.prefix)
        self.node.log_file = cluster.folder / f"{name}.log"

    def make_home(self, verb, argument):
        self.node.cli(verb, argument, "--listen", LOOPBACK)
        self._has_home = True
        self.recorder.record()
        self._prune_hard()

    def start(self):
        """The harness's own wait would rewrite node.toml, without a sync."""
        self.node.start(wait=False).wait(lambda status: status, "the daemon to answer")

    def stop(self):
        self.node.stop()
        self.recorder.record()

    def recording(self):
        return Recording(short(self.node.peer_id), self.node.events("adopted"), self.recorder.moments)

    def _prune_hard(self):
        """Then no spare artifact can hide a loss. The edit itself must be safe from a power cut."""
        settings, draft = self.node.home / "node.toml", self.node.home / "node.toml.new"
        draft.write_text("disk_budget = 1\n" + settings.read_text())
        self.recorder.record(draft)
        draft.replace(settings)
        self.recorder.record(self.node.home)

    def _promised(self):
        cut_work = sum(line["work"] for line in self.node.events("cut"))
        return Promised(self._has_home, len(self.node.events("adopted")), cut_work)


def record_run(folder):
    library, cluster = build_library(folder), Cluster(folder)
    with ExitStack() as stack:
        founder, joiner = (RecordedNode(cluster, name, library) for name in ("a", "b"))
        for each in (founder.recorder, joiner.recorder, cluster):
            stack.enter_context(closing(each))
        _train_alone(founder, folder / "run.toml")
        _train_together(founder, joiner)
        _roll_back(founder.node, joiner.node)
        joiner.stop()
        founder.stop()
    for node in cluster.nodes:
        assert "Traceback" not in node.log(), node.log()[-8000:]
    return {"founder": founder.recording(), "joiner": joiner.recording()}


def _train_alone(founder, run_file):
    run_file.write_text(tomli_w.dumps({"name": "test", "rounds": {"window": "0.3s"}}))
    founder.make_home("init", run_file)
    founder.start()
    learner = founder.node.learn("--size", MIN_WORKING_BYTES // 4)  # so that most heads are not synced
    founder.node.wait_round(TOO_FAR_TO_RECOMPUTE)
    learner.kill()
    founder.stop()
    founder.node.cli("amend", "--min-peers", 2)
    founder.start()


def _train_together(founder, joiner):
    joiner.make_home("join", founder.node.cli("invite").stdout.strip())
    joiner.start()
    joiner.node.wait_round(TOO_FAR_TO_RECOMPUTE)
    founder.node.cli("pin", "tip")
    founder.node.learn()
    joiner.node.learn()
    until(
        lambda: all(min(each.recording().shared_rounds()) for each in (founder, joiner)),
        "each node to propose",
    )


def _roll_back(founder, joiner):
    founder.ask(Pause(), Done)  # or rounds would pile up while the next command starts
    target = next(head["round"] for head in founder.heads() if head["pinned"])
    founder.cli("rollback", target)
    founder.ask(Resume(), Done)
    for node in (founder, joiner):
        node.wait(lambda s: s["epoch"] == 1 and s["round"] > target + 1, "a round after the rollback")
