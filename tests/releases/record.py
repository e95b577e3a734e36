"""Write what this release stores and sends, for every later one to open: `python -m tests.releases.record`.

A release's folder never changes once it is out. Its keys were made for it, and guard nothing.
"""

import json
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import p2pd
from p2pd.core.home import Home
from p2pd.daemon.runs.envelopes import RunEnvelope
from p2pd.rounds.messages import Message, Records, Status, TipSummary, Want
from p2pd.store.store import Store
from tests.harness import LOOPBACK, PATIENCE_S, ROOT, Cluster, finish
from tests.releases import surface
from tests.runs.support import run_file

KEPT = ("identity.json", "node.toml", "node.key", "owner.key", "ledger.sqlite", "runs/1.sqlite")
REPORTS = ("status", "peers", "heads", "heads --run 1", "runs", "invites", "verify")
MAX_HEX = 40_000  # a page of history is far longer, and messages.json has a short one
SIZE = ("--size", 64)
ROUNDS_APART = 20  # after a shorter fork the candidates are open again, and no branch is joined


class History:
    """Two runs with one of everything. The peers listen nowhere, so no later test dials their ports."""

    def __init__(self, cluster):
        self.cluster = cluster
        rounds = {"window": "0.3s", "count": 2, "min_peers": 3}
        self.owner = self.start(cluster.found("--name", "owner", rounds=rounds))
        self.tokens = {
            "fleet": self.invite("--name", "fleet"),
            "stolen": self.invite("--name", "stolen", "--expires", "7d"),
            "websocket": self.invite("--bootstrap", f"wss://hub.test/p2p/{self.owner.peer_id}"),
        }
        self.peers = [cluster.join("--follow", token=self.tokens["fleet"]) for _ in range(2)]
        for peer in self.peers:
            peer.configure(listen=[])
            self.start(peer)
        self.nodes = [self.owner, *self.peers]

    def start(self, node):
        return node.start(launcher=("-m", "tests.releases.tapped_daemon", node.home.with_suffix(".sent")))

    def invite(self, *options):
        return self.owner.cli("invite", *options).stdout.strip()

    def train_to_the_end(self):
        for learner in [node.learn(*SIZE) for node in self.nodes]:
            assert learner.wait(PATIENCE_S) == 0
        finish(self.nodes)

    def amend(self, *options, count):
        self.owner.cli("amend", "--count", count, *options)
        for node in self.nodes:
            node.wait(lambda status: status["count"] == count, "the amendment")

    def steer_the_first_run(self):
        self.train_to_the_end()
        self.owner.cli("pin", "1")
        self.owner.cli("revoke", "stolen")
        self.owner.cli("rollback", "1")
        self.amend(count=3)
        self.train_to_the_end()

    def begin_the_second_run(self):
        tables = {"rounds": {"window": "0.2s", "count": 1000}, "merge": {"stripe_above": 2}}
        self.owner.cli("next", run_file(self.cluster.folder, "second", **tables))
        self.owner.wait(lambda status: status["run_number"] == 2, "the second run")
        self.train_alone(self.owner, 1)
        for node in self.peers:
            node.wait(lambda status: status["run_number"] == 2 and status["round"], "the second run")

    def train_alone(self, node, rounds):
        assert node.learn(*SIZE, "--rounds", rounds).wait(PATIENCE_S) == 0

    def join_a_branch(self):
        """The peers reach each other only through the owner."""
        self.owner.stop()
        self.train_alone(self.peers[0], ROUNDS_APART)
        self.peers[0].stop()
        self.train_alone(self.start(self.owner), 2 * ROUNDS_APART)
        self.start(self.peers[0])
        for node in self.nodes:
            node.wait(lambda _, node=node: node.heads(1)[0]["joined"], "a joined head")

    def stripe_the_last_head(self):
        """Right after the joined one, so that the home still holds what both were made from."""
        self.amend("--min-peers", 3, count=self.owner.status()["round"] + 1)
        self.train_to_the_end()
        assert self.owner.events("adopted")[-1].get("stripes"), "the last head is not striped; record again"

    def stop(self):
        for node in reversed(self.nodes):
            node.stop()
        self.owner.configure(listen=[LOOPBACK])


def messages(ledger):
    signed, amendments = ledger.tip().signed, tuple(ledger.amendments())
    head = signed.head
    status = Status(
        tip=TipSummary(id=head.id, epoch=head.epoch, round=head.round, work=head.work),
        amendments=len(amendments),
        last_amendment=amendments[-1].amendment.id,
        training=True,
        open=(signed.candidates[0].candidate.id,),
    )
    heads = tuple(ledger.ancestry(head.id, 2))  # the striped one, and the joined one
    records = Records(
        genesis=ledger.genesis(), amendments=amendments, heads=heads, candidates=signed.candidates
    )
    return {
        "status": Message(name="owner", status=status),
        "want": Message(want=Want(genesis=True, amendments_after=0, head=head.id), want_history=head.parent),
        "records": Message(records=records),
        "history": Message(history=heads[1:]),
    }


def payloads(folder):
    """For each field that the daemons have filled, the shortest payload with it, in hex."""
    shortest = {}
    sent = {line for file in folder.glob("*.sent") for line in file.read_text().split()}
    for text in sorted((text for text in sent if len(text) < MAX_HEX), key=len):
        envelope = RunEnvelope.opened(data := bytes.fromhex(text))
        record = Message.decode(data) if envelope.payload == data else envelope
        for name, value in record.model_dump(exclude_defaults=True).items():
            for inner in value if isinstance(value, dict) else [""]:
                shortest.setdefault(f"{type(record).__name__}.{name}.{inner}".rstrip("."), text)
    return dict(sorted(shortest.items()))


def copy_home(home, out):
    shutil.copytree(home / "store/artifacts", out / "store/artifacts")
    (out / "runs").mkdir()
    for name in KEPT:
        if name.endswith(".sqlite"):
            with closing(sqlite3.connect(home / name, isolation_level=None)) as ledger:
                ledger.execute("UPDATE events SET record = replace(record, ?, '/var/lib/p2pd')", (str(home),))
                ledger.execute("VACUUM")
        shutil.copyfile(home / name, out / name)


def main():
    out = Path(__file__).with_name(p2pd.__version__)
    if out.exists():
        raise SystemExit(f"{out} exists. If that release is not out yet, remove it first.")
    with tempfile.TemporaryDirectory() as folder, closing(Cluster(Path(folder))) as cluster:
        history = History(cluster)
        history.steer_the_first_run()
        history.begin_the_second_run()
        history.join_a_branch()
        history.stripe_the_last_head()
        owner = history.owner
        reports = {words: json.loads(owner.cli(*words.split(), "--json").stdout) for words in REPORTS}
        history.stop()
        with Store(Home(owner.home)) as store:
            made = {name: message.encode().hex() for name, message in messages(store.ledger).items()}
        sent = payloads(cluster.folder)
        copy_home(owner.home, out / "home")
    shutil.copytree(ROOT / "protocols/vectors", out / "vectors")
    (out / "token.txt").write_text(history.tokens["fleet"] + "\n")
    files = {"tokens": history.tokens, "reports": reports, "messages": made, "payloads": sent}
    for name, value in files.items():
        (out / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")
    (out.with_name("surfaces") / f"{out.name}.json").write_text(surface.as_text(surface.surface()))


if __name__ == "__main__":
    main()
