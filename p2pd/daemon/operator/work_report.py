"""The account of this node's work: cut, merged, still open, and lost."""

from itertools import takewhile

from p2pd.control.messages import WorkReport
from p2pd.core.records import Head
from p2pd.rounds.view import View
from p2pd.store.ledger import Ledger


def work_report(ledger: Ledger, view: View | None, own_id: str) -> WorkReport:
    """`cut` and `merged` are the ledger's, so they are durable. `lost` is the machine's.

    The ledger has a cut before the machine, and a head after it. Work between the two is open.
    """
    tip = ledger.tip()
    cut, merged = ledger.own_work()
    lost = max(0, cut - merged)
    if view:
        adopted = _merged_in_tip(view, tip.signed.head if tip else None, merged, own_id)
        open_ = 0 if view.state == "finished" else view.open_work
        lost = min(lost, max(0, view.cut_work - adopted - open_))
    return WorkReport(cut=cut, merged=merged, open=max(0, cut - merged - lost), lost=lost)


def _merged_in_tip(view: View, committed: Head | None, merged: int, own_id: str) -> int:
    if view.tip is None or committed is None or view.tip.id == committed.id:
        return merged
    if view.tip.tally:
        counted = view.tip.tally.of(own_id)
        return counted.work if counted else 0
    newer = takewhile(lambda head: head.id not in (committed.id, committed.parent), view.recent_heads)
    return merged + sum(part.work for head in newer for part in head.contributions if part.author == own_id)
