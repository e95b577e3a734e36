"""A home's ledger and artifacts, opened together. Commands may open them while the daemon runs."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from p2pd.core.descriptor import ArtifactRef, Descriptor
from p2pd.core.errors import P2pdError, Refusal, UsageError
from p2pd.core.genesis import Genesis
from p2pd.core.home import Home
from p2pd.core.lease import refuse_if_elsewhere
from p2pd.core.recipe import Recipe
from p2pd.core.records import SignedHead
from p2pd.core.text import short
from p2pd.store.artifacts import Artifacts
from p2pd.store.database import VERSION, Database, damaged
from p2pd.store.events import Events
from p2pd.store.ledger import Ledger
from p2pd.store.replay import HeldHeads, replay_line
from p2pd.store.runs import Runs, find_run

HEAD_NAME = re.compile(r"tip|best|[0-9]+|[0-9a-fA-F]{6,64}")


@dataclass(frozen=True)
class HeadFiles:
    """A head with the files that make it a model, each re-hashed a moment ago."""

    genesis: Genesis
    signed: SignedHead
    weights: Path
    base: dict[str, Path]
    descriptor: Descriptor  # of the weights
    open_file: BinaryIO | None = None  # unless they are durable, all that keeps them from going

    def __del__(self) -> None:
        if self.open_file:
            self.open_file.close()


def _path_of(file: BinaryIO) -> Path:
    """It holds even after the file has lost its name."""
    return Path(f"/proc/self/fd/{file.fileno()}")


class Store:
    """Owns the ledger's connections."""

    def __init__(self, home: Home, peer_id: str | None = None, protocol: int = VERSION) -> None:
        """Only a home that is being made gives `peer_id` and `protocol`, and gets a new ledger."""
        if peer_id is None:
            peer_id = home.identity().peer_id
            require_ledger(home)
        refuse_if_elsewhere(home)
        self._database = Database(home.ledger_file, protocol)
        self.ledger = Ledger(self._database, peer_id)
        self.events = Events(self._database)
        self.artifacts = Artifacts(home.store_folder, self._database)
        self.runs = Runs(home.runs_folder, self._database, self.ledger)
        self._archive: Database | None = None
        try:
            if home.run is not None and (file := self._archive_of(home.run)):
                self._archive = Database(file)
                self.ledger, self.events = Ledger(self._archive, peer_id), Events(self._archive)
        except P2pdError:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()
        if self._archive:
            self._archive.close()

    @property
    def is_earlier_run(self) -> bool:
        return self._archive is not None

    def find_head(self, name: str = "tip") -> SignedHead:
        """The head that a user means by `tip`, `best`, a round, or the start of an id."""
        tip = self.ledger.tip()
        if tip is None and self.is_earlier_run:
            raise P2pdError("no_head", "This node holds no head of that run.", "`p2pd runs` says why.")
        if tip is None and self.runs.number > 1:
            remedy = "Wait until `p2pd status` shows a round, or add `--run previous`."
            raise P2pdError("no_head", f"This node holds no head of run {self.runs.number} yet.", remedy)
        if tip is None:
            raise P2pdError(
                "no_head",
                "This node holds no head yet.",
                "Start `p2pd run`, and wait until `p2pd status` shows a round.",
            )
        if name == "tip":
            return tip.signed
        if name == "best":
            if best := self.ledger.best():
                return best.signed
            raise UsageError(
                "no_eval_loss",
                "This node has measured no held-out loss, so it knows no best head.",
                "Set `eval_data` in node.toml, or call `swarm.evaluate` in your script.",
            )
        if re.fullmatch(r"[0-9]{1,11}", name) and (entry := self.ledger.at_round(int(name))):
            return entry.signed
        if re.fullmatch(r"[0-9a-fA-F]{6,64}", name):
            matches = self.ledger.head_ids(name.lower())
            if len(matches) == 1 and (signed := self.ledger.head(matches[0])):
                return signed
        if re.fullmatch(r"[0-9]{1,11}", name) and int(name) < tip.signed.head.round:
            raise UsageError(
                "unknown_head",
                f"This node has no record of round {name}: it has not been fetched, or has been thinned out.",
                "`p2pd heads` shows the rounds on record, and `p2pd pin` keeps one for good.",
            )
        raise UsageError(
            "unknown_head",
            f"`{name}` is no round or head that this node knows; its tip is round {tip.signed.head.round}.",
            "Give a round, or 6 or more characters of an id from `p2pd heads`.",
        )

    def head_files(self, name: str = "tip") -> HeadFiles:
        signed, signed_genesis = self.find_head(name), self.ledger.genesis()
        if signed_genesis is None or signed_genesis.genesis.run != signed.head.run:
            raise P2pdError("run_changed", "This node has just gone on to another run.", "Add --run.")
        genesis = signed_genesis.genesis
        base = {
            str(f.name): self._sound_file(f.artifact.id, f"the base's {f.name}") for f in genesis.base.files
        }
        weights_id = signed.head.weights.id
        if not self.artifacts.is_durable(weights_id) and (found := self._open_unsynced(signed)):
            file, described = found
            return HeadFiles(genesis, signed, _path_of(file), base, described, file)
        weights = self._sound_file(weights_id, f"the weights of round {signed.head.round}")
        descriptor = self.artifacts.descriptor(weights_id)
        assert descriptor is not None, "it has just been re-hashed"
        return HeadFiles(genesis, signed, weights, base, descriptor)

    def held_heads(self) -> HeldHeads:
        return HeldHeads(self.ledger, set(self.artifacts.lengths()) | self.artifacts.working_ids())

    def keep_weights(self, weights: ArtifactRef) -> bool:
        """Make them durable if there is a way. The caller has the home's lock."""
        from p2pd.store.checkpoints import keep_weights  # it loads numpy, which most commands never need

        return keep_weights(self.artifacts, self.ledger, weights)

    def evict_last_round(self) -> None:
        """Free the cache that the tip's inputs fill, for the files of the round that is beginning.

        A virtual machine hands idle memory back to its host, and then pays dearly to touch it again.
        """
        tip = self.ledger.tip()
        if tip and (parent := self.ledger.head(tip.signed.head.parent)):
            for ref in Recipe.of(tip.signed, parent.head).inputs:
                self.artifacts.evict(ref.id)

    def _archive_of(self, name: str) -> Path | None:
        """None for the run that the node is in."""
        listed = self.runs.listed()
        run = find_run(listed, name, self.runs.number)
        if run.number == self.runs.number:
            return None
        if run.number > listed.current:
            raise UsageError("run_not_held", f"So far {run.label} is only queued.", "Wait for its turn.")
        if not self.runs.is_archived(run.number):
            raise UsageError(
                "run_not_held", f"This node has taken no part in {run.label}.", "Ask a node that has."
            )
        return self.runs.archive_file(run.number)

    def _open_unsynced(self, signed: SignedHead) -> tuple[BinaryIO, Descriptor] | None:
        """The running daemon's copy of a head's weights, or else a replay's."""
        from p2pd.store.merging import Merger
        from p2pd.tensors.chunking import describe

        genesis, weights = self.ledger.run.genesis, signed.head.weights
        with suppress(OSError, Refusal):
            file = self.artifacts.path(weights.id).open("rb")
            found = describe(_path_of(file), kind=genesis.head_kind, schema_hash=genesis.schema_hash)
            if found.id == weights.id:
                return file, found
            file.close()
        with suppress(FileNotFoundError):  # pruned meanwhile
            line = replay_line(self.ledger, signed, self.artifacts.intact)
            for made, drafts in Merger(self.artifacts, self.ledger).replay(line):
                if made is signed:
                    path, descriptor = next(iter(drafts.items()))
                    return path.open("rb"), descriptor
        return None

    def _sound_file(self, artifact_id: str, what: str) -> Path:
        if not self.artifacts.has(artifact_id) and self.is_earlier_run:
            remedy = "An earlier run keeps its last, best and pinned heads, until `p2pd runs --remove`."
            raise P2pdError("not_held", f"This node no longer holds {what}.", remedy)
        if not self.artifacts.has(artifact_id):
            raise P2pdError(
                "not_held",
                f"This node does not hold {what}: pruned, or not downloaded.",
                "`p2pd heads` shows which heads are held, and `p2pd pin` keeps one.",
            )
        if not self.artifacts.intact(artifact_id):
            self.artifacts.report_damage(artifact_id)
            raise P2pdError(
                "artifact_damaged",
                f"Artifact {short(artifact_id)}, {what}, is damaged on disk.",
                "A running daemon fetches it again from a peer; then try again.",
            )
        return self.artifacts.path(artifact_id)


def require_ledger(home: Home) -> None:
    if not home.ledger_file.exists():
        raise damaged(home.ledger_file, "is missing")


def has_head(home: Home, run_number: int) -> bool:
    """False for a run that is queued, that was never founded, or that this node has missed."""
    with suppress(UsageError), Store(home.at_run(str(run_number))) as store:
        return store.ledger.tip() is not None
    return False
