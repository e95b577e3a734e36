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
from p2pd.rounds.messages import Message, Records, Standing, Status, Want
from p2pd.store.store import Store
from tests.harness import LOOPBACK, Cluster, finish

KEPT = ("identity.json", "node.toml", "node.key", "owner.key", "ledger.sqlite")


def train(cluster):
    """A short history with one of everything. The peer listens nowhere, so no later test dials its port."""
    owner = cluster.found("--name", "owner", rounds={"window": "0.3s", "count": 2, "min_peers": 2}).start()
    token = owner.cli("invite", "--name", "fleet").stdout.strip()
    owner.cli("invite", "--name", "stolen", "--expires", "7d")
    peer = cluster.join(token=token)
    peer.configure(listen=[])
    nodes = [owner, peer.start()]
    for node in nodes:
        node.learn("--size", 64)
    finish(nodes)
    owner.cli("pin", "1")
    owner.cli("revoke", "stolen")
    owner.cli("rollback", "1")
    owner.cli("amend", "--count", "3")
    for node in nodes:
        node.wait(lambda status: status["epoch"] == 1 and status["count"] == 3, "the amendments")
        node.learn("--size", 64)
    finish(nodes)
    reports = {verb: json.loads(owner.cli(verb, "--json").stdout) for verb in ("status", "peers", "heads")}
    for node in nodes:
        node.stop()
    owner.configure(listen=[LOOPBACK])
    return owner, token, reports


def messages(ledger):
    signed, amendments = ledger.tip().signed, tuple(ledger.amendments())
    head = signed.head
    status = Status(
        tip=Standing(id=head.id, epoch=head.epoch, round=head.round, work=head.work),
        amendments=len(amendments),
        last_amendment=amendments[-1].amendment.id,
        training=True,
        open=(signed.candidates[0].candidate.id,),
    )
    records = Records(
        genesis=ledger.genesis(), amendments=amendments, heads=(signed,), candidates=signed.candidates
    )
    return {
        "status": Message(name="owner", status=status),
        "want": Message(want=Want(genesis=True, amendments_after=0, head=head.id), want_history=head.parent),
        "records": Message(records=records),
        "history": Message(history=tuple(ledger.ancestry(head.parent, 1))),
    }


def main():
    out = Path(__file__).with_name(p2pd.__version__)
    if out.exists():
        raise SystemExit(f"{out} exists. If that release is not out yet, remove it first.")
    with tempfile.TemporaryDirectory() as folder, closing(Cluster(Path(folder))) as cluster:
        owner, token, reports = train(cluster)
        with Store(Home(owner.home)) as store:
            sent = {name: message.encode().hex() for name, message in messages(store.ledger).items()}
        with closing(sqlite3.connect(owner.home / "ledger.sqlite", isolation_level=None)) as ledger:
            ledger.execute(
                "UPDATE events SET record = replace(record, ?, '/var/lib/p2pd')", (str(owner.home),)
            )
            ledger.execute("VACUUM")
        shutil.copytree(owner.home / "store/artifacts", out / "home/store/artifacts")
        for name in KEPT:
            shutil.copyfile(owner.home / name, out / "home" / name)
    (out / "token.txt").write_text(token + "\n")
    for name, value in (("reports", reports), ("messages", sent)):
        (out / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


if __name__ == "__main__":
    main()
