"""The chain as operators see it, for the daemon and for commands that read a home at rest."""

from p2pd.control.messages import CandidateReport, GetHeads, HeadReport, HeadsReport
from p2pd.store.ledger import ChainEntry
from p2pd.store.store import Store


def heads_report(store: Store, request: GetHeads) -> HeadsReport:
    held, chain = store.artifacts.lengths(), store.ledger.chain(request.limit, request.before_round)
    return HeadsReport(heads=tuple(_report(entry, entry.signed.head.weights.id in held) for entry in chain))


def _report(entry: ChainEntry, held: bool) -> HeadReport:
    head = entry.signed.head
    by_id = {signed.candidate.id: signed.candidate for signed in entry.signed.candidates}
    candidates = tuple(
        CandidateReport(
            id=id_,
            peer_id=part.author,
            work=by_id[id_].work,
            loss=by_id[id_].loss,
            norm=by_id[id_].norm,
            rounds_late=head.round - 1 - by_id[id_].start.round,
            capped=part.scale < 1 or part.work < sum(by_id[other].work for other in part.candidates),
        )
        for part in head.contributions
        for id_ in part.candidates
    )
    return HeadReport(
        round=head.round,
        epoch=head.epoch,
        head=head.id,
        parent=head.parent if head.round else None,
        artifact=head.weights.id,
        work=head.work,
        proposer=entry.signed.proposer,
        candidates=candidates,
        eval_loss=entry.eval_loss,
        adopted_at=entry.adopted_at,
        held=held,
        pinned=entry.pinned,
    )
