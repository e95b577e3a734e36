"""What a home knows beyond its present run: the owner's list, this node's choices, and the earlier runs.

The ledger always holds one run. Going on to the next copies it to `runs/NUMBER.sqlite`, and then empties it
in one commit. Artifacts stay where they are, so a base that two runs share is held once.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from sqlite3 import Connection
from typing import Literal

from p2pd.core.canonical import Id, Record
from p2pd.core.config import NodeSettings
from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import UsageError
from p2pd.core.files import make_folder_durably, replacing
from p2pd.core.keys import Key
from p2pd.core.manifest import Manifest, RunNumber
from p2pd.core.membership import Revocations
from p2pd.core.queued_runs import Barred, ListedRun, ModelSources, RunList, SignedMemberNews, SignedRunList
from p2pd.core.text import printable
from p2pd.store.database import Database
from p2pd.store.ledger import FIRST_MANIFEST_FACT, REVOKED_FACT, Ledger, no_manifest

_LIST, _OWN, _NEWS = "runs.list", "runs.own", "runs.news"
_decode_list = lru_cache(maxsize=2)(SignedRunList.decode)  # the daemon looks at it all the time


class StartingHead(Record):
    run: RunNumber
    head: str  # as `export --head` takes it


class FoundingPlan(Record):
    """How the owner's node makes a queued run's genesis."""

    run: Id
    sources: ModelSources
    start: StartingHead | None = None


class KeptRun(Record):
    """An earlier run's artifacts. `needed` goes only when the user removes the run."""

    number: RunNumber
    needed: tuple[ArtifactRef, ...]
    wanted: tuple[ArtifactRef, ...] = ()


class OwnRuns(Record):
    """This node's own business."""

    version: Literal[1] = 1
    accepted: Id | None = None  # the run that its operator has agreed to go on to
    opened: Id | None = None  # the run that this very node has begun, and so may found
    plans: tuple[FoundingPlan, ...] = ()
    kept: tuple[KeptRun, ...] = ()

    def plan(self, run: str) -> FoundingPlan | None:
        return next((each for each in self.plans if each.run == run), None)

    def sources(self, run: ListedRun, node: NodeSettings) -> ModelSources:
        """The first run's are in node.toml."""
        if plan := self.plan(run.manifest.id):
            return plan.sources
        names = ModelSources.model_fields if run.number == 1 else ()
        return ModelSources(**{name: getattr(node, name) for name in names})


class HeardNews(Record):
    version: Literal[1] = 1
    members: tuple[SignedMemberNews, ...] = ()


def find_run(runs: RunList, name: str, present: int) -> ListedRun:
    """The run that a user means by its number or name, or by `previous`: the one before `present`."""
    name = name.strip()
    matches = [each for each in runs.runs if str(each.number) == name]
    matches = matches or [each for each in runs.runs if each.manifest.settings.name == name]
    if not matches and name == "previous":
        matches = [each for each in runs.runs if each.number < present][-1:]
    if len(matches) > 1:
        numbers = ", ".join(str(each.number) for each in matches)
        raise UsageError("ambiguous_run", f"The runs {numbers} are all named `{name}`.", "Give the number.")
    if not matches:
        message = f"This node knows no run `{printable(name, 80)}`."
        raise UsageError("unknown_run", message, "Give a number or a name from `p2pd runs`.")
    return matches[0]


def absences(runs: RunList, news: Iterable[SignedMemberNews], revoked: Revocations) -> list[SignedMemberNews]:
    """Of the members that say why they take no part in the run that is on."""
    current = (each for each in news if each.news.run == runs.current_run.manifest.id)
    return [
        each
        for each in current
        if (each.news.waits or each.news.problem) and not revoked.cover(each.credential)
    ]


class Runs:
    """Owns the facts named `runs.*`. Commands and the daemon both change them, each in a `changing` block."""

    def __init__(self, folder: Path, database: Database, ledger: Ledger) -> None:
        self._folder = folder
        self._db = database
        self._ledger = ledger

    def manifest(self) -> Manifest | None:
        """Of the run that this node is in."""
        return self._ledger.manifest()

    @property
    def number(self) -> int:
        manifest = self.manifest()
        return manifest.number if manifest else 1

    def signed(self) -> SignedRunList | None:
        """None until the owner first queues a run."""
        record = self._db.value("SELECT record FROM facts WHERE name = ?", _LIST)
        return _decode_list(record) if record else None

    def listed(self) -> RunList:
        if signed := self.signed():
            return signed.runs
        if (manifest := self.manifest()) is None:
            raise no_manifest()
        return RunList(runs=(ListedRun(manifest=manifest),))

    def own(self) -> OwnRuns:
        return self._ledger.fact(_OWN, OwnRuns) or OwnRuns()

    def agrees_to(self, run: ListedRun, follows: bool) -> bool:
        return follows or self.own().accepted == run.manifest.id

    def news(self) -> tuple[SignedMemberNews, ...]:
        return (self._ledger.fact(_NEWS, HeardNews) or HeardNews()).members

    def set_news(self, members: tuple[SignedMemberNews, ...]) -> None:
        self._ledger.set_fact(_NEWS, HeardNews(members=members))

    def archive_file(self, number: int) -> Path:
        return self._folder / f"{number}.sqlite"

    def is_archived(self, number: int) -> bool:
        """A crash may leave a copy of the run that the node is still in, and that one means nothing."""
        return number < self.number and self.archive_file(number).exists()

    def archive(self) -> None:
        make_folder_durably(self._folder)
        for draft in self._folder.glob(".*.tmp*"):
            draft.unlink()
        with replacing(self.archive_file(self.number)) as draft:
            self._db.copy_to(draft)

    @contextmanager
    def changing(self) -> Iterator["RunsChange"]:
        """One commit. Nobody else writes meanwhile, and reads show what was there before it."""
        with self._db.transaction() as connection:
            yield RunsChange(connection, self._ledger)


class RunsChange:
    """The writes of one commit."""

    def __init__(self, connection: Connection, ledger: Ledger) -> None:
        self._connection = connection
        self._ledger = ledger

    def set_own(self, own: OwnRuns) -> None:
        self._set(_OWN, own)

    def take_list(self, signed: SignedRunList) -> None:
        self._set(_LIST, signed)
        self._set(REVOKED_FACT, signed.runs.revoked.plus(self._ledger.revocations()))

    def sign_list(self, runs: RunList, owner: Key) -> None:
        """As the successor of the list that it was made from, with every revocation so far."""
        revoked = runs.revoked.plus(self._ledger.revocations())
        self.take_list(SignedRunList.sign(runs.replace(sequence=runs.sequence + 1, revoked=revoked), owner))

    def begin_run(self, manifest: Manifest) -> None:
        """Forget the present run, which is archived. Facts named `net.*` and `runs.*` stay."""
        first = self._ledger.first_manifest()
        assert first, "no list is taken before the first manifest"
        self._set(FIRST_MANIFEST_FACT, first)
        self._set(REVOKED_FACT, Barred().plus(self._ledger.revocations()))
        for table in ("chain", "heads", "candidates", "amendments", "counters"):
            self._connection.execute(f"DELETE FROM {table}")
        self._connection.execute("DELETE FROM facts WHERE name NOT LIKE 'net.%' AND name NOT LIKE 'runs.%'")
        # The last event stays, so that the next ones go on from its number.
        self._connection.execute("DELETE FROM events WHERE number < (SELECT max(number) FROM events)")
        self._set("manifest", manifest)

    def _set(self, name: str, record: Record) -> None:
        self._connection.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, record.encode()))
