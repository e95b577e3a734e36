"""Changing the owner's queue. Every file is checked before any is queued."""

from dataclasses import dataclass
from pathlib import Path

from p2pd.cli.home.create import model_paths, require_held_out
from p2pd.core.config import NodeSettings, RunFile
from p2pd.core.config_reader import load_settings
from p2pd.core.errors import UsageError
from p2pd.core.home import Home
from p2pd.core.keys import Key
from p2pd.core.manifest import MAX_RUNS, Manifest, RunSettings, Sequel
from p2pd.core.queued_runs import ListedRun, ModelSources, RunList
from p2pd.core.text import size_text
from p2pd.core.training_packages import require_training_packages
from p2pd.store.runs import FoundingPlan, OwnRuns, StartingHead, find_run
from p2pd.store.store import Store

MAX_LIST_BYTES = 4 << 20  # every neighbour is sent it


def founders_key(home: Home) -> Key:
    if not home.identity().founder:
        raise UsageError(
            "not_the_owner",
            "Only the node that founded the first run can change the queue, since it founds the others too.",
            "Run it there. Without a file, `p2pd next` accepts the owner's offer for this node.",
        )
    if not home.owner_key_file.exists():
        raise UsageError(
            "not_the_owner",
            f"The daemon needs the owner's key to begin a run, and there is none at {home.owner_key_file}.",
            "Put it back there.",
        )
    return home.owner_key()


def queue(home: Home, store: Store, files: list[Path]) -> list[ListedRun]:
    owner, node = founders_key(home), home.settings()
    loaded = [(file, load_settings(file, RunFile)) for file in files]
    with store.runs.changing() as change:
        draft = _Draft(home, node, store.runs.listed(), store.runs.own())
        added = [draft.add(file, settings) for file, settings in loaded]
        if (size_bytes := len(draft.runs.encode())) > MAX_LIST_BYTES:
            raise _full(f"The runs' settings would take {size_text(size_bytes)} together, past 4 MiB.")
        change.sign_list(draft.runs, owner)
        change.set_own(draft.own)
    return added


def cancel(home: Home, store: Store, name: str) -> ListedRun:
    owner = founders_key(home)
    with store.runs.changing() as change:
        runs, own = store.runs.listed(), store.runs.own()
        run = find_run(runs, name, runs.current)
        if run.number <= runs.current:
            remedy = "`p2pd finish` ends the one that is on."
            raise UsageError("not_queued", f"It is too late to cancel {run.label}.", remedy)
        require_no_heir(runs, own, run)
        change.sign_list(runs.replace(runs=tuple(each for each in runs.runs if each != run)), owner)
        change.set_own(own.replace(plans=tuple(each for each in own.plans if each.run != run.manifest.id)))
    return run


def require_no_heir(runs: RunList, own: OwnRuns, run: ListedRun) -> None:
    for later in runs.queued:
        plan = own.plan(later.manifest.id)
        if plan and plan.start and plan.start.run == run.number:
            raise UsageError(
                "run_needed",
                f"The queued {later.label} starts from {run.label}.",
                f"Cancel that first, with `p2pd next --cancel {later.number}`.",
            )


@dataclass
class _Draft:
    """The list and the plans, as the files so far leave them."""

    home: Home
    node: NodeSettings
    runs: RunList
    own: OwnRuns

    def add(self, file: Path, settings: RunFile) -> ListedRun:
        first, number = self.runs.runs[0].manifest, self.runs.runs[-1].number + 1
        if first.version == 1:
            raise UsageError(
                "old_protocol",
                "This run has protocol 1, whose nodes may be of a release that knows no queue.",
                "Found a run in a new home, once. Its members can then go on from run to run.",
            )
        if settings.protocol == 1:
            raise UsageError(
                "old_protocol", f"A queued run has protocol 2, and {file} asks for 1.", "Leave it out."
            )
        if number > MAX_RUNS:
            raise _full(f"One membership has {MAX_RUNS:,} runs at most.")
        shared, sources, start = settings.shared(), ModelSources(**model_paths(settings, file)), None
        if settings.start:
            earlier = self._earlier(file, settings.start.run, number)
            shared, sources = self._inherited(file, shared, sources, earlier)
            start = StartingHead(run=earlier.number, head=self._head(file, settings.start.head, earlier))
        elif shared.model:
            require_training_packages()  # this node makes its round 0
        if shared.model is None and self.node.data and not self.node.script:
            raise UsageError(
                "no_model",
                f"{file} has no [model] table, so this node's learner would have nothing to train.",
                "A queued run takes nothing over from the one before. Start from `p2pd config show`,"
                " or add [start] to train on from its head.",
            )
        if shared.rounds.patience:
            require_held_out(self.node, shared, f"`patience` in {file}")
        sequel = Sequel(first_run=first.id, number=number)
        manifest = Manifest(version=2, owner=first.owner, settings=shared, sequel=sequel)
        run = ListedRun(manifest=manifest, base=_base_name(sources))
        plan = FoundingPlan(run=run.manifest.id, sources=sources, start=start)
        self.runs = self.runs.replace(runs=(*self.runs.runs, run))
        self.own = self.own.replace(plans=(*self.own.plans, plan))
        return run

    def _earlier(self, file: Path, name: str, number: int) -> ListedRun:
        try:
            return find_run(self.runs, name, number)
        except UsageError as error:
            raise UsageError(error.reason, f"{file}, [start]: {error.message}", error.remedy) from None

    def _inherited(
        self, file: Path, shared: RunSettings, sources: ModelSources, earlier: ListedRun
    ) -> tuple[RunSettings, ModelSources]:
        """A head fits only the model and the adapter that it was trained in."""
        old, old_sources = earlier.manifest.settings, self.own.sources(earlier, self.node)
        differs = {
            "[model]": shared.model is not None and (shared.model, sources) != (old.model, old_sources),
            "[adapter]": shared.adapter is not None and shared.adapter != old.adapter,
        }
        if table := next((name for name in differs if differs[name]), None):
            raise UsageError(
                "bad_start",
                f"{file} starts from {earlier.label}, and has another {table} than that.",
                "Leave the table out. Or drop [start], and name a merged export as `source`.",
            )
        return shared.replace(model=old.model, adapter=old.adapter), old_sources

    def _head(self, file: Path, name: str, earlier: ListedRun) -> str:
        """Any but the last and the best must exist already, and be sure to stay."""
        name = "tip" if name.lower() == "last" else name.lower()
        has_ended = earlier.number < self.runs.current
        if earlier.number > self.runs.current and name not in ("tip", "best"):
            message = f"{file} starts from head `{name}` of {earlier.label}, which has not begun."
            raise UsageError("bad_start", message, 'Write `head = "tip"` or "best".')
        if not has_ended and name in ("tip", "best"):
            if name == "best":
                require_held_out(self.node, earlier.manifest.settings, f'`head = "best"` in {file}')
            return name
        with Store(self.home.at_run(str(earlier.number))) as store:
            head = store.find_head(name).head
            is_pinned = any(each.head.id == head.id for each in store.ledger.pinned())
        kept = (ref for each in self.own.kept if each.number == earlier.number for ref in each.needed)
        if has_ended and head.weights not in kept:
            message = (
                f"{file} starts from round {head.round} of {earlier.label}, which this node has not kept."
            )
            raise UsageError(
                "bad_start", message, "A run keeps its last, best and pinned heads until it is removed."
            )
        if not (has_ended or is_pinned):
            message = f"{file} starts from round {head.round}, which may be pruned before its turn."
            raise UsageError("bad_start", message, f"Keep it with `p2pd pin {head.round}` first.")
        return head.id


def _base_name(sources: ModelSources) -> str | None:
    """Where a folder lies is the owner's own business."""
    source = sources.model_source
    return (source and (Path(source).name if Path(source).is_absolute() else source)[:200]) or None


def _full(message: str) -> UsageError:
    return UsageError("too_many_runs", message, "Found further runs in a new home.")
