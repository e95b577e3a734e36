"""The chain as operators see it, for the daemon and for commands that read a home at rest."""

from p2pd.control.messages import CandidateReport, GetHeads, HeadReport, HeadsReport, JoinReport
from p2pd.core.extras import read_extras
from p2pd.core.recipe import Recipe
from p2pd.core.records import Contribution, SignedCandidate, SignedHead
from p2pd.core.telemetry import Telemetry, read_telemetry
from p2pd.store.ledger import ChainEntry
from p2pd.store.store import Store


def heads_report(store: Store, request: GetHeads) -> HeadsReport:
    held, chain = store.held_heads(), store.ledger.chain(request.limit, request.before_round)
    reports = (_report(e, held(e.signed), _joined(store, e.signed)) for e in chain)
    return HeadsReport(heads=tuple(reports))


def _joined(store: Store, signed: SignedHead) -> tuple[JoinReport, ...]:
    if not (signed.head.joins and signed.branches):
        return ()
    parent = store.ledger.head(signed.head.parent)  # a node that is catching up may lack it for a moment
    tally = Recipe(parent.head, signed.head.contributions, signed.candidates).tally if parent else None
    reports = []
    for join, branch in zip(signed.head.joins, signed.branches, strict=True):
        authors = branch.head.counted.work_beyond(tally) if tally else {}
        reports.append(JoinReport(head=join.head, round=branch.head.round, work=join.work, authors=authors))
        tally = tally and tally.plus(branch.head.counted.authors, signed.head.round)
    return tuple(reports)


def _is_capped(part: Contribution, by_id: dict[str, SignedCandidate]) -> bool:
    return part.scale < 1 or part.work < sum(by_id[id_].candidate.work for id_ in part.candidates)


def _candidate(signed: SignedCandidate, round_: int, capped: bool) -> CandidateReport:
    candidate = signed.candidate
    telemetry = read_telemetry(candidate.extras) or Telemetry()
    return CandidateReport(
        id=candidate.id,
        peer_id=candidate.author,
        work=candidate.work,
        loss=candidate.loss,
        norm=candidate.norm,
        rounds_late=abs(round_ - 1 - candidate.start.round),
        capped=capped,
        name=read_extras(candidate.extras).name or signed.credential.grant.name,
        work_per_s=telemetry.work_per_s,
        learning_rate=telemetry.learning_rate,
    )


def _report(entry: ChainEntry, held: bool, joined: tuple[JoinReport, ...]) -> HeadReport:
    head = entry.signed.head
    by_id = {signed.candidate.id: signed for signed in entry.signed.candidates}
    candidates = tuple(
        _candidate(by_id[id_], head.round, _is_capped(part, by_id))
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
        joined=joined,
        eval_loss=entry.eval_loss,
        eval_wins=entry.eval_wins,
        adopted_at=entry.adopted_at,
        clock_s=head.clock_s,
        held=held,
        pinned=entry.pinned,
    )
