"""Serving the runs that this node has left, so that a neighbour who is still in one gets its last head."""

from contextlib import suppress
from typing import NamedTuple

from p2pd.core.errors import P2pdError
from p2pd.core.home import Home
from p2pd.daemon.peers.record_requests import page_of_heads, wanted_records
from p2pd.daemon.runs.envelopes import RunEnvelope, RunNetwork
from p2pd.rounds.amendment_tree import AmendmentTree
from p2pd.rounds.messages import MAX_PAGE, Message, Status, TipSummary
from p2pd.store.store import Store

_OPEN_AT_ONCE = 8


class _Served(NamedTuple):
    store: Store
    status: Status


class EarlierRuns:
    """Owns the archives that are open. To such a neighbour this node looks like a hub that has finished."""

    def __init__(self, home: Home, network: RunNetwork) -> None:
        self._home = home
        self._network = network
        self._served: dict[int, _Served | None] = {}

    def close(self) -> None:
        for served in filter(None, self._served.values()):
            served.store.close()
        self._served.clear()

    def answer(self, peer_id: str, number: int, payload: bytes) -> None:
        asked = Message.decode(payload)
        if number not in self._served:
            if len(self._served) >= _OPEN_AT_ONCE:
                self.close()
            self._served[number] = self._open(number)
        if (served := self._served[number]) is None:
            return
        ledger = served.store.ledger
        with suppress(P2pdError):  # a damaged archive is no fault of the neighbour's, and stops no run
            answer = Message(
                status=served.status if asked.status else None,
                records=wanted_records(ledger, asked.want) if asked.want else None,
                history=page_of_heads(ledger, asked.want_history, MAX_PAGE) if asked.want_history else None,
            )
            envelope = RunEnvelope(run=self._network.run_number, answers=number, payload=answer.encode())
            self._network.send_envelope(peer_id, envelope)

    def _open(self, number: int) -> _Served | None:
        with suppress(P2pdError):  # this node missed that run
            store = Store(self._home.at_run(str(number)))
            manifest, tip = store.ledger.manifest(), store.ledger.tip()
            if manifest and tip:
                head = tip.signed.head
                amendments = AmendmentTree(manifest, (each.amendment for each in store.ledger.amendments()))
                status = Status(
                    tip=TipSummary(id=head.id, epoch=head.epoch, round=head.round, work=head.work),
                    amendments=len(amendments),
                    last_amendment=amendments.rules.last_amendment,
                    training=False,
                )
                return _Served(store, status)
            store.close()
        return None
