"""`p2pd next`, `runs` and `config show`. They work with the daemon up or down."""

from pathlib import Path
from typing import Annotated, Any

import typer

from p2pd.cli.common import HomeOption, JsonOption, RunOption, print_json, print_table, say, warn
from p2pd.cli.home.run_file import run_file_text
from p2pd.cli.runs import queueing
from p2pd.cli.runs.overview import RunOverview, freed_bytes, overviews
from p2pd.core.errors import UsageError
from p2pd.core.home import Home
from p2pd.core.queued_runs import ListedRun
from p2pd.core.text import duration_text, loss_text, printable, size_text
from p2pd.rounds.amendment_tree import AmendmentTree
from p2pd.store.runs import absences, find_run
from p2pd.store.store import Store

_COLUMNS = (
    "RUN",
    "NAME",
    "STATE",
    "HERE",
    "RATE",
    "ROUND",
    "WORK",
    "LOSS",
    "HELD-OUT",
    "BEST",
    "TIME",
    "KEPT",
    "BUDGET",
    "MODEL",
)
_NAME_CHARACTERS = 32


def next_(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[RUN.TOML]...", help="The runs, in order. With none: accept the owner's offer."
        ),
    ] = None,
    cancel: Annotated[
        str | None, typer.Option(metavar="RUN", help="Take a run out of the queue, by number or name.")
    ] = None,
    home: HomeOption = None,
) -> None:
    """Queue runs for the same members. On a member's node, go on to the run that is offered."""
    place = Home.locate(home)
    if files and cancel:
        raise UsageError("bad_setting", "--cancel takes no file.", "Cancel first, and then queue.")
    with Store(place) as store:
        if cancel is not None:
            say(f"Cancelled {queueing.cancel(place, store, cancel).label}.")
        elif files:
            _describe_queued(store, queueing.queue(place, store, files))
        else:
            _accept(place, store)


def _describe_queued(store: Store, added: list[ListedRun]) -> None:
    runs = store.runs.listed()
    for run in added:
        before = find_run(runs, "previous", run.number)
        say(f"Queued {run.label}, after {before.label}.")
        if not _has_an_end(store, before):
            warn(f"There is no budget in {before.label}, so it goes on until `p2pd finish`.")
        if run.manifest.settings.model is None and before.manifest.settings.model:
            warn(f"There is no [model] in {run.label}, so it waits for a script to attach on this node.")
    say("Nodes that joined with --follow go on by themselves. On the others, `p2pd next` accepts a run.")


def _has_an_end(store: Store, run: ListedRun) -> bool:
    if run.number != store.runs.number:
        return run.manifest.settings.rounds.unit is not None
    rules = AmendmentTree(run.manifest, (each.amendment for each in store.ledger.amendments())).rules
    return rules.budget.unit is not None or rules.ends_after is not None or store.ledger.genesis() is None


def _accept(home: Home, store: Store) -> None:
    if home.identity().founder:
        raise UsageError(
            "nothing_to_queue", "Name a run's file.", "`p2pd config show > next.toml` writes one."
        )
    with store.runs.changing() as change:
        runs = store.runs.listed()
        if (offer := runs.offer_to(store.runs.number)) is None:
            raise UsageError(
                "no_offer", "This node has heard of no further run.", "Only the owner can queue one."
            )
        change.set_own(store.runs.own().replace(accepted=offer.manifest.id))
    when = "now" if offer.number == runs.current else "when its turn comes"
    say(f"Accepted {offer.label}. The daemon goes on to it {when}, with this node's own data.")


def runs(
    remove: Annotated[
        str | None,
        typer.Option(
            metavar="RUN", help="Let an earlier run's heads and base go from this node. Its records stay."
        ),
    ] = None,
    json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Compare the earlier, present and queued runs, oldest first."""
    place = Home.locate(home)
    with Store(place) as store:
        if remove is not None:
            _remove(store, remove)
            return
        found = overviews(place, store) if store.runs.manifest() else []
        if json:
            print_json([each.model_dump() for each in found])
        elif found:
            print_table(_COLUMNS, map(_row, found))
            _explain(store)
        else:
            say("This node has not met the swarm yet, so it knows no run.")


def _row(run: RunOverview) -> tuple[object, ...]:
    return (
        run.number,
        printable(run.name, _NAME_CHARACTERS),
        run.state,
        run.here,
        run.learning_rate and f"{run.learning_rate:g}",
        run.round,
        None if run.work is None else f"{run.work:,}",
        loss_text(run.loss),
        loss_text(run.eval_loss),
        None if run.best_round is None else f"{loss_text(run.best_eval_loss)}@{run.best_round}",
        duration_text(run.clock_s) if run.clock_s else None,
        size_text(run.kept_bytes) if run.kept_bytes else None,
        run.budget.text if run.budget else None,
        run.model and run.model[-80:],
    )


def _explain(store: Store) -> None:
    listed = store.runs.listed()
    for run in listed.runs:
        if run.failure:
            say(f"The owner's node could not found {run.label}. {run.failure}")
    for each in absences(listed, store.runs.news(), store.ledger.revocations()):
        say(each.sentence(listed.current))


def _remove(store: Store, name: str) -> None:
    with store.runs.changing() as change:
        listed, own = store.runs.listed(), store.runs.own()
        run = find_run(listed, name, store.runs.number)
        if run.number >= store.runs.number:
            raise UsageError(
                "not_earlier", f"This node has not left {run.label}.", "Only an earlier run can go."
            )
        queueing.require_no_heir(listed, own, run)
        size_bytes = freed_bytes(store, run.number)
        change.set_own(own.replace(kept=tuple(each for each in own.kept if each.number != run.number)))
    say(f"Removed the heads of {run.label}. The daemon frees {size_text(size_bytes)} when it next prunes.")


def config_show(run: RunOption = None, home: HomeOption = None) -> None:
    """Print a run's settings as a run.toml, to keep, or to change and queue."""
    place = Home.locate(home)
    with Store(place) as store:
        listed, own = store.runs.listed(), store.runs.own()
        shown = find_run(listed, run or str(store.runs.number), store.runs.number)
        sources = own.sources(shown, place.settings())
        model = next(each.model for each in overviews(place, store) if each.number == shown.number)
    settings, plan = shown.manifest.settings, own.plan(shown.manifest.id)
    table: dict[str, Any] = {"protocol": shown.manifest.version} | settings.model_dump(exclude_none=True)
    if settings.model:
        source = sources.model_source or model or "unknown"  # only the owner knows where a folder lies
        paths = sources.model_dump(exclude_none=True, exclude={"model_source"})
        table["model"] = {"source": source} | paths | table["model"]
    if plan and plan.start:
        table["start"] = plan.start.model_dump()
    print(run_file_text(table), end="")
