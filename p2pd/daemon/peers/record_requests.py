"""Answering a neighbour's wants from the ledger."""

from p2pd.core.records import MAX_HEAD_CANDIDATES, SignedHead
from p2pd.rounds.messages import MAX_AMENDMENTS, Records, Want
from p2pd.store.ledger import Ledger


def page_of_heads(ledger: Ledger, head_id: str, depth: int) -> tuple[SignedHead, ...]:
    """A head and as many of its ancestors as are quick to send and to verify."""
    page: list[SignedHead] = []
    candidates = 0
    for signed in ledger.ancestry(head_id, depth):
        candidates += len(signed.candidates)
        if page and candidates > MAX_HEAD_CANDIDATES:
            break
        page.append(signed)
    return tuple(page)


def wanted_records(ledger: Ledger, want: Want) -> Records:
    amendments = []
    if (after := want.amendments_after) is not None:
        amendments = [signed for signed in ledger.amendments() if signed.amendment.number > after]
        amendments.sort(key=lambda signed: signed.amendment.number)
    return Records(
        genesis=ledger.genesis() if want.genesis else None,
        amendments=tuple(amendments[:MAX_AMENDMENTS]),
        heads=page_of_heads(ledger, want.head, want.depth) if want.head else (),
        candidates=tuple(signed for id_ in want.candidates if (signed := ledger.candidate(id_))),
    )
