"""What `p2pd peers` says of members that are not in this node's run."""

import time
from contextlib import suppress
from typing import NamedTuple

from p2pd.control.messages import PeerReport, PeersReport
from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.extras import read_extras
from p2pd.core.home import Home
from p2pd.core.membership import Credential
from p2pd.daemon.operator.peer_report import unlinked_peer
from p2pd.daemon.runs.envelopes import RunEnvelope, RunNetwork
from p2pd.rounds.messages import Message
from p2pd.rounds.view import View
from p2pd.store.store import Store

_MISSED_HEADS = 2


class _EarlierTrainer(NamedTuple):
    run: int
    name: str | None
    credential: Credential
    seen_at: float | None  # Unix time


class Elsewhere:
    """Owns which run each neighbour is in, and who trained in the last run that this node had a head of."""

    def __init__(self, home: Home, store: Store, network: RunNetwork) -> None:
        self._network = network
        self._runs: dict[str, int] = {}
        self._names: dict[str, str] = {}
        self._trainers = _last_trainers(home, store)
        self._trainers.pop(home.identity().peer_id, None)

    def heard(self, peer_id: str, envelope: RunEnvelope) -> None:
        self._runs[peer_id] = envelope.run
        if envelope.payload and envelope.run != self._network.run_number and peer_id not in self._names:
            with suppress(Refusal):  # another run's messages are not ours to judge
                if name := Message.decode(envelope.payload).name:
                    self._names[peer_id] = name

    def disconnected(self, peer_id: str) -> None:
        self._runs.pop(peer_id, None)
        self._names.pop(peer_id, None)

    def added_to(self, report: PeersReport, view: View | None) -> PeersReport:
        peers = {peer.peer_id: peer for peer in report.peers}
        has_missed_heads = bool(view and view.tip and view.tip.round >= _MISSED_HEADS)
        for peer_id, trainer in self._trainers.items():
            if peer_id in peers:
                peers[peer_id] = peers[peer_id].replace(name=peers[peer_id].name or trainer.name)
            elif not self._network.revoked.cover(trainer.credential):
                peers[peer_id] = unlinked_peer(peer_id, trainer.name).replace(
                    state="gone" if has_missed_heads else "other_run",
                    other_run=trainer.run,
                    last_seen_s=trainer.seen_at and max(0.0, time.time() - trainer.seen_at),
                )
        return PeersReport(peers=tuple(self._with_its_run(peers[peer_id]) for peer_id in sorted(peers)))

    def _with_its_run(self, peer: PeerReport) -> PeerReport:
        run = self._runs.get(peer.peer_id)
        if run is None or run == self._network.run_number:
            return peer
        peer = peer.replace(other_run=run, name=self._names.get(peer.peer_id, peer.name))
        # One that has gone on still serves this run's last head, and says that it holds it.
        return peer if peer.quarantined else peer.replace(state="other_run", training=False)


def _last_trainers(home: Home, store: Store) -> dict[str, _EarlierTrainer]:
    """Each as of its last candidate."""
    for number in range(store.runs.number - 1, 0, -1):
        if not store.runs.is_archived(number):
            continue
        with suppress(P2pdError), Store(home.at_run(str(number))) as earlier:  # it may have no head
            rounds = sorted({each.round for each in earlier.find_head().head.counted.authors})
            return {
                signed.candidate.author: _EarlierTrainer(
                    number,
                    read_extras(signed.candidate.extras).name or signed.credential.grant.name,
                    signed.credential,
                    entry.adopted_at,
                )
                for entry in filter(None, map(earlier.ledger.at_round, rounds))
                for signed in entry.signed.candidates
            }
    return {}
