"""Taking in what peers bring, and asking them for what is missing."""

from dataclasses import dataclass

from p2pd.core.errors import Refusal
from p2pd.core.records import Head, SignedCandidate, SignedHead
from p2pd.rounds.actions import JobResult, Outcome
from p2pd.rounds.decisions import Decisions
from p2pd.rounds.follower import Follower
from p2pd.rounds.messages import MAX_AMENDMENTS, Records, Status, TipSummary, Want
from p2pd.rounds.neighbours import Neighbour, Neighbours
from p2pd.rounds.pool import Pool, Stage, within_reach
from p2pd.rounds.presences import Presences
from p2pd.rounds.rules import Rules
from p2pd.rounds.striping import Striping
from p2pd.rounds.timeouts import Timeouts
from p2pd.rounds.tree import SUFFIX
from p2pd.rounds.validity import Validator


@dataclass
class Intake:
    """Screens records, and hands each to the part that owns its kind."""

    _validator: Validator
    _timeouts: Timeouts
    _pool: Pool
    _follower: Follower
    _neighbours: Neighbours
    _presences: Presences
    _decisions: Decisions
    _striping: Striping
    disk_failed: bool = False  # then it pulls nothing

    @property
    def _rules(self) -> Rules:
        return self._validator.rules

    @property
    def _tip(self) -> Head | None:
        return self._follower.tip

    def hear(self, now: float, peer_id: str, status: Status) -> None:
        neighbour = self._neighbours.setdefault(peer_id, Neighbour())
        neighbour.status, neighbour.fresh_until = status, now + self._timeouts.silence_s
        amendments = self._validator.amendments
        if status.amendments > len(amendments) or status.last_amendment not in amendments:
            self._ask_for_amendments(peer_id, status.amendments)
        for presence in status.presences or ():
            self._presences.add(presence)
        if status.tip and self._rules.prefers(status.tip, self._tip):
            self._ask_for_ancestors(peer_id, status.tip)
            return
        shares_tip = bool(status.tip and self._tip and status.tip.id == self._tip.id)
        neighbour.doubted &= not shares_tip
        if self._follower.heads_only or not (shares_tip or self._rules.protocol.tallies):
            return
        if shares_tip or not self._striping.is_on:  # a listing holds for one tip
            self._ask_for_candidates(peer_id, status.open, status.listed if shares_tip else None)
        for head_id in self._follower.branches.hear(status):
            self._decisions.send(peer_id, Want(head=head_id, depth=SUFFIX))

    def receive(self, now: float, peer_id: str, records: Records) -> None:
        """All but its amendments, which come first and change more than this."""
        for head in reversed(records.heads):
            self._meet_head(now, head)
        for candidate in records.candidates:
            self._meet_candidate(now, candidate)
        for presence in records.presences or ():
            self._presences.add(presence)
        if records.intent:
            self._striping.hear(now, records.intent, pulls=not self.disk_failed)
        if records.suspect and not self.disk_failed:
            self._striping.suspect(records.suspect)
        newest = records.heads[0].head if records.heads else None
        if newest and self._validator.amendments.binding(newest) is None:
            self._ask_for_amendments(peer_id, newest.amendments)
        elif newest and newest.id in self._follower.tree.known and self._rules.prefers(newest, self._tip):
            self._ask_for_ancestors(peer_id, newest)

    def answer(self, peer_id: str, candidate_ids: tuple[str, ...]) -> None:
        """The ledger has only the candidates that are held."""
        entries = (self._pool.entries.get(id_) for id_ in candidate_ids)
        if found := tuple(entry.signed for entry in entries if entry and entry.is_usable):
            self._decisions.send(peer_id, Records(candidates=found))

    def _meet_head(self, now: float, signed: SignedHead) -> None:
        head = signed.head
        if head.id in self._follower.tree.known or self._validator.amendments.binding(head) is None:
            return  # its amendments are asked for, and then the next status brings this head again
        try:
            self._validator.check_signers(signed)
        except Refusal as refusal:
            self._decisions.blame(now, signed.proposer, refusal)
            return
        self._follower.learn(signed)
        if self._tip and head.parent in (self._tip.id, self._tip.parent):
            if head.stripes:
                self._striping.note_crowd()
            else:
                for candidate in signed.candidates:
                    self._meet_candidate(now, candidate)

    def _meet_candidate(self, now: float, signed: SignedCandidate) -> None:
        candidate, tip = signed.candidate, self._tip
        if candidate.id in self._pool.entries or tip is None or not within_reach(candidate, tip):
            return
        is_behind = candidate.start.round > tip.round + 1 and self._follower.is_behind(now)
        if is_behind or tip.has_counted(candidate):
            return
        is_quarantined = self._decisions.faults[candidate.author].quarantined(now)
        if is_quarantined or self._rules.revoked.cover(signed.credential):
            self._pool.add(now, signed, Stage.REFUSED)
            return
        try:
            self._validator.screen(candidate)
        except Refusal as refusal:
            self._decisions.refuse(now, signed, refusal)
            return
        self._striping.note_author(candidate.author)
        pulls = not (self.disk_failed or self._follower.heads_only)
        if self._striping.is_on:
            self._pool.add(now, signed, Stage.LISTED)
        elif pulls and self._pool.add(now, signed, Stage.FETCHING):
            self._decisions.fetch_from(candidate.author)

    def fetched(self, now: float, candidate_id: str, outcome: Outcome) -> None:
        author, entry = self._pool.end_fetch(candidate_id), self._pool.entries.get(candidate_id)
        if entry and entry.stage is Stage.FETCHING:
            if outcome is JobResult.OK:
                self._pool.set_stage(candidate_id, Stage.HELD)
                self._timeouts.note(transfer_s=now - entry.seen_at)
            elif isinstance(outcome, Refusal):
                self._decisions.refuse(now, entry.signed, outcome)
            else:
                self._pool.remove(candidate_id)
        self._decisions.fetch_from(author)

    def _ask_for_candidates(
        self, peer_id: str, held: tuple[str, ...], listed: tuple[str, ...] | None
    ) -> None:
        unknown = tuple(id_ for id_ in held if id_ not in self._pool.entries)
        unlisted = tuple(id_ for id_ in listed or () if id_ not in self._pool.entries)
        if unknown or unlisted:
            self._decisions.send(peer_id, Want(candidates=unknown, listed=unlisted or None))

    def _ask_for_amendments(self, peer_id: str, theirs: int) -> None:
        after = self._rules.amendments
        if self._rules.protocol.chains_amendments:  # from before where a rival line may have parted
            self._decisions.send(
                peer_id, Want(amendments_after=max(0, min(after, theirs) - MAX_AMENDMENTS // 2))
            )
        elif theirs > after:
            self._decisions.send(peer_id, Want(amendments_after=after))

    def _ask_for_ancestors(self, peer_id: str, head: Head | TipSummary) -> None:
        if gap := self._follower.tree.gap(head.id):
            just_one = gap == head.id and self._tip is not None and head.round == self._tip.round + 1
            self._decisions.send(peer_id, Want(head=gap, depth=1 if just_one else SUFFIX))
