"""Committing a change of runs. A crash at any point leaves the node whole in the one or in the other."""

from collections.abc import Callable

import structlog

from p2pd.core.home import Home
from p2pd.core.queued_runs import LastHead, RunList
from p2pd.rounds.amendment_tree import AmendmentTree
from p2pd.store.ledger import Ledger
from p2pd.store.runs import KeptRun
from p2pd.store.store import Store

log = structlog.get_logger()


def leave_run(home: Home, store: Store, failure: str | None, save_events: Callable[[], None]) -> None:
    """For the run that the list says is on, or on the founder's node for the first one that is queued."""
    runs, number = store.runs, store.runs.number
    if (left := runs.listed().run(number)) and left.last:
        _end_on(store, left.last)
    kept = _make_durable(store, number)
    save_events()
    runs.archive()
    with runs.changing() as change:
        listed, own = runs.listed(), runs.own()
        if listed.current == number:
            # The owner may have emptied the queue, or raised the budget, a moment ago.
            if not listed.queued or not _is_over(store.ledger, failure):
                return
            listed = _advanced(listed, store.ledger, failure)
            change.sign_list(listed, home.owner_key())
            own = own.replace(opened=listed.current_run.manifest.id)
        change.set_own(own.replace(kept=(*own.kept, kept)))
        change.begin_run(listed.current_run.manifest)


def _end_on(store: Store, last: LastHead) -> None:
    """Work that this node brought after the owner had gone on is in nobody else's last head."""
    tip, signed = store.ledger.tip(), store.ledger.head(last.id)
    if tip is None:
        return
    if tip.signed.head.id != last.id and signed and store.keep_weights(last.weights):
        store.ledger.adopt(signed)
    elif tip.signed.head.id != last.id:
        why = f"The run ended at round {last.round}, in a head that this node could not get."
        log.warning("left on another head", round=tip.signed.head.round, why=why)
    cut, merged = store.ledger.own_work()
    if cut > merged:
        log.warning("work lost", work=cut - merged, cause="run_ended")


def _make_durable(store: Store, number: int) -> KeptRun:
    ledger, artifacts = store.ledger, store.artifacts
    if (tip := ledger.tip()) is None:
        return KeptRun(number=number, needed=())
    best = ledger.best()
    heads = [tip.signed, *([best.signed] if best else []), *ledger.pinned()]
    weights = [ref for ref in dict.fromkeys(each.head.weights for each in heads) if store.keep_weights(ref)]
    genesis = ledger.run.genesis
    base = [file.artifact for file in genesis.base.files if artifacts.has(file.artifact.id)]
    # Where every weight is trained, round 0 is the model that a later run would else fetch again.
    # A neighbour that is behind adopts the last head only with its momentum.
    wanted = (genesis.weights, *tip.signed.head.artifacts[1:])
    return KeptRun(number=number, needed=(*weights, *base), wanted=wanted)


def _is_over(ledger: Ledger, failure: str | None) -> bool:
    if (tip := ledger.tip()) is None:
        return failure is not None
    amendments = AmendmentTree(ledger.run.manifest, (each.amendment for each in ledger.amendments()))
    return amendments.rules.reached(tip.signed.head)


def _advanced(listed: RunList, ledger: Ledger, failure: str | None) -> RunList:
    ended = listed.current_run.replace(failure=failure)
    if tip := ledger.tip():
        head = tip.signed.head
        last = LastHead(id=head.id, round=head.round, work=head.work, weights=head.weights)
        ended = ended.replace(last=last, failure=None)
    runs = tuple(ended if each.number == ended.number else each for each in listed.runs)
    return listed.replace(runs=runs, current=listed.queued[0].number)
