"""Each run as this node knows it, from the ledger and the archives."""

from typing import Any, Literal

from p2pd.control.messages import StatusReport
from p2pd.core.budget import Budget
from p2pd.core.canonical import Record
from p2pd.core.home import Home
from p2pd.core.queued_runs import ListedRun, RunList
from p2pd.rounds.amendment_tree import AmendmentTree
from p2pd.store.ledger import Ledger
from p2pd.store.runs import absences
from p2pd.store.store import Store

RunState = Literal["queued", "running", "finished", "failed"]
Part = Literal["present", "kept", "removed", "missed", "offered", "will_follow"]


class AbsentMember(Record):
    peer_id: str
    name: str | None
    waits: bool
    problem: str | None


class RunOverview(Record):
    """One entry of `p2pd runs --json`."""

    number: int
    run: str
    name: str
    state: RunState
    here: Part  # this node's part in it
    model: str | None = None
    learning_rate: float | None
    budget: Budget | None
    settings: dict[str, Any]
    round: int | None = None
    work: int | None = None
    head: str | None = None
    artifact: str | None = None
    clock_s: float | None = None
    loss: float | None = None
    eval_loss: float | None = None
    best_round: int | None = None
    best_eval_loss: float | None = None
    kept_bytes: int = 0  # that removing it would free
    failure: str | None = None
    absent: tuple[AbsentMember, ...] = ()


def is_last_run(home: Home, status: StatusReport) -> bool:
    """Whether the node stays in the run of that status, unless its operator steps in."""
    with Store(home) as store:
        offer = store.runs.listed().offer_to(store.runs.number)
        goes_on = offer is not None and store.runs.agrees_to(offer, home.follows())
        return not goes_on and store.runs.number == (status.run_number or 1)


def overviews(home: Home, store: Store) -> list[RunOverview]:
    runs = store.runs.listed()
    return [_overview(home, store, runs, run) for run in runs.runs]


def _overview(home: Home, store: Store, runs: RunList, run: ListedRun) -> RunOverview:
    settings, sources = run.manifest.settings, store.runs.own().sources(run, home.settings())
    state: RunState = "running" if run.number == runs.current else "queued"
    if run.number < runs.current:
        state = "failed" if run.failure else "finished"
    overview = RunOverview(
        number=run.number,
        run=run.manifest.id,
        name=settings.name,
        state=state,
        here=_part(home, store, runs, run),
        model=sources.model_source or run.base,
        learning_rate=settings.train.learning_rate if settings.model else None,
        budget=settings.rounds.budget if settings.rounds.unit else None,
        settings=settings.model_dump(mode="json", exclude_none=True),
        kept_bytes=freed_bytes(store, run.number),
        failure=run.failure,
        absent=_absent(store, runs) if run.number == runs.current else (),
    )
    if overview.here in ("present", "kept", "removed"):
        with Store(home.at_run(str(run.number))) as its:
            overview = _with_history(overview, run, its.ledger)
    if last := run.last:
        if last.id != overview.head:  # this node's losses are then of some other head
            overview = overview.replace(clock_s=None, loss=None, eval_loss=None)
        overview = overview.replace(round=last.round, work=last.work, head=last.id, artifact=last.weights.id)
    return overview


def freed_bytes(store: Store, number: int) -> int:
    """Without what another run keeps too, as it does a shared base."""
    kept = store.runs.own().kept
    own = {ref.id for each in kept if each.number == number for ref in (*each.needed, *each.wanted)}
    own -= {ref.id for each in kept if each.number != number for ref in each.needed}
    if own and (signed := store.ledger.genesis()):
        own -= {signed.genesis.weights.id, *(file.artifact.id for file in signed.genesis.base.files)}
    lengths = store.artifacts.lengths() if own else {}
    return sum(lengths.get(each, 0) for each in own)


def _part(home: Home, store: Store, runs: RunList, run: ListedRun) -> Part:
    if run.number == store.runs.number:
        return "present"
    if store.runs.is_archived(run.number):
        return "kept" if any(each.number == run.number for each in store.runs.own().kept) else "removed"
    if run.number < runs.current:
        return "missed"
    return "will_follow" if store.runs.agrees_to(run, home.follows()) else "offered"


def _absent(store: Store, runs: RunList) -> tuple[AbsentMember, ...]:
    return tuple(
        AbsentMember(
            peer_id=each.peer_id, name=each.name, waits=bool(each.news.waits), problem=each.news.problem
        )
        for each in absences(runs, store.runs.news(), store.ledger.revocations())
    )


def _with_history(overview: RunOverview, run: ListedRun, ledger: Ledger) -> RunOverview:
    genesis, tip, best = ledger.genesis(), ledger.tip(), ledger.best()
    if genesis is None or tip is None:
        return overview if overview.here == "present" else overview.replace(here="missed")
    rules = AmendmentTree(run.manifest, (each.amendment for each in ledger.amendments())).rules
    head = tip.signed.head
    losses = [
        (c.loss, c.work) for c in (each.candidate for each in tip.signed.candidates) if c.loss is not None
    ]
    total = sum(work for _, work in losses)
    return overview.replace(
        state="finished" if rules.reached(head) else overview.state,
        model=genesis.genesis.base.id,
        learning_rate=rules.learning_rate or overview.learning_rate,
        budget=rules.budget if rules.budget.unit else None,
        round=head.round,
        work=head.work,
        head=head.id,
        artifact=head.weights.id,
        clock_s=head.clock_s,
        loss=sum(loss * (work / total) for loss, work in losses) if losses else None,
        eval_loss=ledger.latest_eval_loss(),
        best_round=best.signed.head.round if best else None,
        best_eval_loss=best.eval_loss if best else None,
    )
