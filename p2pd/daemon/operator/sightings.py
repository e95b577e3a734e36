"""Every trainer that this node knows of: its latest candidate, and when it was last heard from."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from p2pd.core.extras import Extras, read_extras
from p2pd.core.membership import Credential
from p2pd.core.records import Candidate, Head
from p2pd.core.tally import MAX_AUTHORS
from p2pd.core.telemetry import Telemetry, read_telemetry
from p2pd.rounds.messages import Status
from p2pd.rounds.view import View
from p2pd.rounds.weighing import MAX_BACKLOG
from p2pd.store.ledger import ChainEntry, Ledger

_MISSED_HEADS = 2  # one may be missed by chance
_SILENT_ROUNDS = 3.5  # while no head comes, a trainer still cuts every two
_UNLINKED_ROUNDS = 2  # for one whose link has ended too
_ROUNDS_WITHOUT_TALLY = 256

Standing = Literal["training", "waiting", "done", "left", "gone", "revoked"]


@dataclass
class Sighting:
    """All that is known of one trainer. Only `round` is, once the records of its rounds are thinned out."""

    round: int = 0  # of the last head that has its work, or is about to
    seen_at: float | None = None  # on the view's clock
    candidate: Candidate | None = None
    credential: Credential | None = None
    status: Status | None = None  # if it was a neighbour when it was last heard from
    told_name: str | None = None  # over a link; a candidate of protocol 1 has no place for one

    @property
    def extras(self) -> Extras:
        return read_extras(self.candidate.extras if self.candidate else None)

    @property
    def telemetry(self) -> Telemetry | None:
        return read_telemetry(self.candidate.extras if self.candidate else None)

    @property
    def name(self) -> str | None:
        return self.extras.name or self.told_name or (self.credential.grant.name if self.credential else None)


class Sightings:
    """Owns a sighting for each author. It stores nothing: after a restart the ledger gives them again."""

    def __init__(self, ledger: Ledger) -> None:
        self.by_peer: dict[str, Sighting] = {}
        self._ledger = ledger
        self._read: set[tuple[int, int]] = set()  # epochs and rounds
        self._statuses: dict[str, Status] = {}
        self._pooled: set[str] | None = None
        self._tip_at: float | None = None

    def unread_heads(self, tip: Head) -> list[ChainEntry]:
        """Those that hold some author's last candidate, and the tip. It blocks, and changes no sighting."""
        rounds = {each.round for each in tip.counted.authors if each.work}
        if tip.tally is None:
            rounds = set(range(max(1, tip.round - _ROUNDS_WITHOUT_TALLY), tip.round))
        self._read &= {(tip.epoch, round_) for round_ in rounds - {tip.round}}
        unread = sorted(round_ for round_ in {*rounds, tip.round} if (tip.epoch, round_) not in self._read)
        entries = [entry for round_ in unread if (entry := self._ledger.at_round(round_))]
        self._read |= {(tip.epoch, entry.signed.head.round) for entry in entries}
        return entries

    def note_heads(self, view: View, entries: list[ChainEntry]) -> None:
        for entry in entries:
            head = entry.signed.head
            # For a head that came as history, the run's own clock is the best that there is.
            age_s = view.clock_s - head.clock_s if head.clock_s else None
            if entry.adopted_at:
                age_s = time.time() - entry.adopted_at
            at = None if age_s is None else view.now - max(0.0, age_s)
            self._tip_at = at
            for signed in entry.signed.candidates:
                if sighting := self._note_candidate(signed.candidate, at):
                    sighting.credential, sighting.round = signed.credential, head.round
        if view.tip is None:
            return
        for each in view.tip.counted.authors:
            if each.work and (sighting := self._of(each.author)):
                sighting.round = each.round

    def note_view(self, view: View, names: Mapping[str, str]) -> None:
        # What is there at the first look may have lain in the ledger for as long as the daemon was down.
        at = self._tip_at if self._pooled is None and self._tip_at is not None else view.now
        for candidate in view.candidates:
            if candidate.id not in (self._pooled or ()):
                self._note_candidate(candidate, at)
        self._pooled = {candidate.id for candidate in view.candidates}
        for peer_id, status in view.fresh_statuses.items():
            sighting = self._of(peer_id) if status.training else self.by_peer.get(peer_id)
            if sighting and status is not self._statuses.get(peer_id):
                sighting.seen_at, sighting.status = view.now, status
                sighting.told_name = names.get(peer_id, sighting.told_name)
        self._statuses = dict(view.fresh_statuses)

    def standing(self, view: View, peer_id: str) -> Standing:
        """As far as its candidates tell. A neighbour's own word is better."""
        sighting, tip = self.by_peer[peer_id], view.tip
        candidate, counted = sighting.candidate, tip.counted.of(peer_id) if tip else None
        revoked = view.rules.revoked
        if peer_id in revoked.peers or (sighting.credential and revoked.cover(sighting.credential)):
            return "revoked"
        if counted and counted.is_done and not (candidate and candidate.span[1] > counted.end):
            return "done"
        if candidate.last if candidate else counted and counted.left:
            return "left"
        if tip is None or candidate is None or sighting.seen_at is None:
            return "gone"
        has_missed_heads = tip.round - max(sighting.round, candidate.start.round + 1) >= _MISSED_HEADS
        if view.run_is_over:
            return "gone" if has_missed_heads else "done"
        if sighting.status and not sighting.status.training and peer_id not in view.statuses:
            return "gone"
        # Its own word on how slow it is: a step or a transfer may well outlast several rounds.
        timing = sighting.extras.timing
        overdue_s = view.now - sighting.seen_at - (2 * max(timing.step_s, timing.follow_s) if timing else 0.0)
        silence_s = (_UNLINKED_ROUNDS if sighting.status else _SILENT_ROUNDS) * view.pace.round_s
        if overdue_s <= 0 or not (has_missed_heads or overdue_s > silence_s):
            return "training"
        backlog = [each for each in view.candidates if each.author == peer_id and each.start.head == tip.id]
        return "waiting" if len(backlog) >= MAX_BACKLOG and not sighting.status else "gone"

    def _of(self, author: str) -> Sighting | None:
        if author not in self.by_peer and len(self.by_peer) < MAX_AUTHORS:
            self.by_peer[author] = Sighting()
        return self.by_peer.get(author)

    def _note_candidate(self, candidate: Candidate, at: float | None) -> Sighting | None:
        sighting = self._of(candidate.author)
        if sighting and (sighting.candidate is None or _order(candidate) > _order(sighting.candidate)):
            sighting.candidate = candidate
            if candidate.author not in self._statuses:
                sighting.status = None
            sighting.seen_at = max(
                (each for each in (at, sighting.seen_at) if each is not None), default=None
            )
        return sighting


def _order(candidate: Candidate) -> tuple[int, ...]:
    return candidate.start.epoch, candidate.offset or 0, candidate.start.round, candidate.sequence
