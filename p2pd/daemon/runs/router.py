"""Handing each message to the part that owns its run."""

from dataclasses import dataclass

from p2pd.core.errors import Refusal
from p2pd.daemon.runs.earlier import EarlierRuns
from p2pd.daemon.runs.elsewhere import Elsewhere
from p2pd.daemon.runs.envelopes import RunEnvelope
from p2pd.daemon.runs.notices import RunNotices
from p2pd.net.network import Listener


@dataclass
class RunRouter:
    """The network's listener. The inbox behind it sees only the run that this node is in."""

    _number: int
    _inbox: Listener
    _notices: RunNotices
    _earlier: EarlierRuns
    _elsewhere: Elsewhere

    def connected(self, peer_id: str) -> None:
        self._notices.greet(peer_id)
        self._inbox.connected(peer_id)

    def disconnected(self, peer_id: str) -> None:
        self._elsewhere.disconnected(peer_id)
        self._inbox.disconnected(peer_id)

    def refused(self, peer_id: str, refusal: Refusal) -> None:
        self._inbox.refused(peer_id, refusal)

    def gossiped(self, peer_id: str, payload: bytes) -> None:
        """Another run's is passed on unread, for the neighbours that are in it."""
        envelope = RunEnvelope.opened(payload)
        if envelope.payload is None:
            raise Refusal("malformed", "Gossip may carry only records.")
        if envelope.run == self._number:
            self._inbox.gossiped(peer_id, envelope.payload)

    def received(self, peer_id: str, payload: bytes) -> None:
        envelope = RunEnvelope.opened(payload)
        self._notices.hear(envelope)
        self._elsewhere.heard(peer_id, envelope)
        if envelope.payload is None:
            return
        if (envelope.answers or envelope.run) == self._number:
            self._inbox.received(peer_id, envelope.payload)
        elif envelope.answers is None and envelope.run < self._number:
            self._earlier.answer(peer_id, envelope.run, envelope.payload)
