"""Homes with a run in them, made without a daemon."""

import shutil
import socket
from contextlib import contextmanager
from pathlib import Path

from p2pd.cli.home.create import create
from p2pd.core.config import RunFile
from p2pd.core.config_reader import check_settings
from p2pd.core.descriptor import ArtifactRef
from p2pd.core.extras import Extras, Timing
from p2pd.core.genesis import Base, Genesis, TensorSpec
from p2pd.core.home import Home
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from p2pd.core.recipe import Recipe
from p2pd.core.records import Candidate, Head, SignedGenesis
from p2pd.core.telemetry import DeviceGroup, Telemetry, extras_text
from p2pd.daemon.signer import Signer
from p2pd.rounds.rules import Rules
from p2pd.rounds.weighing import LOOKBACK, Context, weigh
from p2pd.store.store import Store
from p2pd.tensors.exchange import describe

RUDE = '../<b>"\x1b[2J[red]\n'
NOTHING = ArtifactRef(id="0" * 64, length=0)
ROUND_S = 10.0
WORK = 500
TIMING = Timing(step_s=1.0, overhead_s=0.0, exchange_s=1.0, follow_s=0.5)
CARDS = DeviceGroup(name="NVIDIA H100", ids=("cuda:0", "cuda:1"), memory_bytes=80 * 10**9)


class MadeUpRun:
    """Its heads are signed and weighed like real ones, and name no weights unless given some."""

    def __init__(self, folder, names=("a",), genesis=None, **run):
        self.home, owner = Home(folder), Key.generate()
        self.manifest = check_settings({"name": "test", **run}, RunFile, "run.toml").manifest(owner.public)
        token = Token.issue(owner, self.manifest.id)
        create(self.home, token, {}, (owner, self.manifest))
        keys = [self.home.node_key(), *(Key.generate() for _ in names[1:])]
        self.signers = [
            Signer(key, token.enrol(key.public), lambda name=name: name)
            for key, name in zip(keys, names, strict=True)
        ]
        with Store(self.home) as store:
            self.genesis = (genesis(store) if genesis else _empty_genesis()).replace(run=self.manifest.id)
            self.line = [self.signers[0].head(Head.first(self.genesis, 2))]
            signed = SignedGenesis(genesis=self.genesis, signature=owner.sign(self.genesis.id))
            store.ledger.found(signed, self.line[0])

    def add_round(self, loss=1.0, rate=1e-3, weights=NOTHING, text=None):
        """`text` stands in for each candidate's extras."""
        parent = self.line[0].head
        telemetry = Telemetry(work_per_s=WORK / ROUND_S, learning_rate=rate, devices=(CARDS,))
        cuts = [
            signer.candidate(
                Candidate(
                    version=2,
                    run=self.manifest.id,
                    author=signer.peer_id,
                    attach_id="0" * 16,
                    sequence=parent.round,
                    start=parent.start,
                    work=WORK,
                    loss=loss,
                    norm=1.0,
                    schema_hash=self.genesis.schema_hash,
                    layout_hash=self.genesis.layout_hash,
                    delta=NOTHING,
                    offset=parent.round * WORK,
                    clock_s=(parent.round + 1) * ROUND_S,
                    extras=text or extras_text(Extras(name=signer.name(), timing=TIMING), telemetry),
                )
            )
            for signer in self.signers
        ]
        cuts = tuple(sorted(cuts, key=lambda each: each.candidate.id))
        weighing = weigh(
            Context(self.line[:LOOKBACK]), [c.candidate for c in cuts], Rules.first(self.manifest)
        )
        self.adopt(Recipe(parent, weighing.contributions, cuts).head(weights), cuts)
        return self

    def adopt(self, head, cuts):
        self.line = [self.signers[0].head(head, cuts), *(s for s in self.line if s.head.round < head.round)]
        with Store(self.home) as store:
            store.ledger.adopt(self.line[0])

    def evaluate(self, round_, loss):
        with Store(self.home) as store:
            store.ledger.set_eval_loss(store.find_head(str(round_)).head.id, loss)


def _empty_genesis():
    return Genesis(
        run=NOTHING.id,
        tensors=(TensorSpec(path="w", kind="float", shape=(1,), role="trainable"),),
        schema_hash=NOTHING.id,
        layout_hash=NOTHING.id,
        weights=NOTHING,
        base=Base(fingerprint=NOTHING.id, length=0),
    )


def stored(store, file, **description):
    with store.artifacts.draft() as draft:
        shutil.copyfile(file, draft)
        descriptor = describe(draft, **description)
        store.artifacts.add(draft, descriptor)
    return descriptor.ref


def scalars(logdir):
    """By run and tag, each step's value, as TensorBoard's own reader gives them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = {}
    for folder in sorted(Path(logdir).glob("*")):
        events = EventAccumulator(str(folder)).Reload()
        found[folder.name] = {
            tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]
        }
    return found


@contextmanager
def refused_port():
    """One on loopback that is held and does not listen, like a server that is down."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
