"""The round protocol, as one node plays it.

1. One window after adopting a head, cut a candidate and announce it. While no head comes, cut again
   every two windows, and pause after a bounded backlog.
2. Pull every announced candidate at once.
3. The first in rank proposes when everyone expected has delivered, or after the grace period. Rank k
   proposes k takeover intervals later.
4. Everyone else recomputes that head, and adopts it only if the bytes match and fork choice prefers it.
5. A node that meets a later round before it has cut, cuts first. That candidate counts late.
"""

from collections.abc import Callable, Iterable
from itertools import islice, takewhile
from types import MappingProxyType

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.genesis import Genesis
from p2pd.core.holds import Holds
from p2pd.core.manifest import Manifest
from p2pd.core.records import Candidate, Head, SignedAmendment, SignedCandidate, SignedHead
from p2pd.rounds import actions, events
from p2pd.rounds.actions import Action, JobResult, Outcome
from p2pd.rounds.cut_timer import NEVER, CutTimer
from p2pd.rounds.faults import Faults
from p2pd.rounds.follower import Follower
from p2pd.rounds.messages import MAX_OPEN, Records, Status, TipSummary, Want
from p2pd.rounds.neighbours import Neighbour, Neighbours
from p2pd.rounds.pace import Stopwatch, reported_timing
from p2pd.rounds.pool import Pool, Stage, within_reach
from p2pd.rounds.proposer import Proposal, Proposer
from p2pd.rounds.rules import Rules
from p2pd.rounds.timeouts import Timeouts
from p2pd.rounds.tree import SUFFIX, HeadEntry
from p2pd.rounds.validity import Validator
from p2pd.rounds.view import State, View
from p2pd.rounds.weighing import MAX_BACKLOG

Sign = Callable[[Head, tuple[SignedCandidate, ...], tuple[str, ...]], SignedHead]

_TRAINING = ("training", "waiting_for_peers")


class Machine:
    """Owns all that a node knows of the rounds. `now` is its driver's monotonic clock.

    The driver calls `restore` once. Then it calls `handle` for each event and `poll`, carries out the
    actions in order, and polls again by `wake_at`. Everyone else reads a `view`.
    """

    def __init__(self, manifest: Manifest, genesis: Genesis, me: str, sign: Sign, holds: Holds) -> None:
        self.state: State = "syncing"
        self.wake_at = -NEVER
        self._me = me
        self._sign = sign
        self._validator = Validator(manifest, genesis)
        self._stopwatch = Stopwatch(self._validator.max_delta_bytes)
        self._pace = self._stopwatch.pace(self._rules.window)
        self._timeouts = Timeouts(self._pace.round_s)
        self._pool = Pool(holds)
        self._faults = Faults()
        self._neighbours = Neighbours()
        self._follower = Follower(self._validator, self._timeouts, self._pool, self._neighbours, holds)
        self._cut_timer = CutTimer()
        self._paused = self._disk_failed = self._said_training = False
        self._diverged: Refusal | None = None  # of a head that most authors build on
        self._proposer: Proposer | None = None
        self._proposal: Proposal | None = None  # while it is being merged
        self._proposed: str | None = None
        self._adopted_at = self._status_at = -NEVER
        self._lost_cuts = 0
        self._orders: actions.LearnerOrders | None = None
        self._out: list[Action] = []

    def restore(
        self,
        now: float,
        amendments: Iterable[SignedAmendment],
        line: list[SignedHead],
        candidates: Iterable[SignedCandidate],
        stored: Callable[[str], bool],
    ) -> None:
        """Resume from the ledger. `line` is the tip and its ancestors, newest first."""
        for signed in amendments:
            self._validator.amend(signed.amendment)
        self._set_pace()
        if not line:
            return
        for head in reversed(line):
            known = self._follower.learn(head)
            known.valid, known.held = True, all(stored(ref.id) for ref in head.head.artifacts)
        for each in candidates:
            if within_reach(each.candidate, line[0].head) and stored(each.candidate.delta.id):
                revoked = self._rules.revoked.cover(each.credential)
                self._pool.add(now, each, Stage.REFUSED if revoked else Stage.HELD)
        self._move_to(now, line[0].head, cut_first=False)

    def handle(self, now: float, event: events.MachineEvent) -> None:
        match event:
            case events.StatusHeard(peer_id, status):
                self._hear(now, peer_id, status)
            case events.RecordsReceived(peer_id, records):
                self._receive(now, peer_id, records)
            case events.PeerConnected(peer_id):
                self._neighbours.setdefault(peer_id, Neighbour())
                self._status_at = -NEVER
            case events.PeerDisconnected(peer_id):
                self._neighbours.pop(peer_id, None)
            case events.PeerRefused(peer_id, refusal):
                self._blame(now, peer_id, refusal)
            case events.OwnerAmended(signed, rollback):
                self._amend(now, signed, rollback)
            case events.OperatorPaused(paused):
                if paused and not self._paused and self._orders and not self._orders.paused:
                    self._cut_timer.order_last_cut(now)
                self._paused = paused
            case events.LearnerAttached(True):
                self._cut_timer.attach(now, self._pace.window_s)
            case events.LearnerAttached(False):
                self._cut_timer.detach()
                self._orders = self._stopwatch.learner = None
            case events.LearnerTimed(step_s, overhead_s):
                self._stopwatch.learner = step_s, overhead_s
                if self._set_pace():
                    self._cut_timer.rewindow(now, self._pace)
            case events.CutAnswered(order, signed):
                self._take_cut(now, order, signed)
            case events.ArtifactsLost(artifact_ids):
                self._pool.forget(artifact_ids)
                self._follower.forget(artifact_ids)
            case events.Fetched(candidate_id, outcome):
                self._fetched(now, candidate_id, outcome)
            case events.Merged(result):
                self._merged(now, result)
            case events.Followed(head_id, outcome):
                proposer = self._follower.followed(now, head_id, outcome).proposer
                if isinstance(outcome, Refusal):
                    self._blame(now, proposer, outcome)
            case events.FollowTimed(follow_s):
                self._stopwatch.followed(follow_s)
            case events.MergeTimed(merge_s):
                self._timeouts.note(merge_s=merge_s)

    def poll(self, now: float, *, disk_failed: bool, dials_only: bool) -> list[Action]:
        """With `dials_only`, no neighbour has dialled this node, so it is nobody's hub."""
        self._disk_failed, follower = disk_failed, self._follower
        self._judge_heads(now)
        if best := next((known for known in follower.better if known.held), None):
            self._adopt(now, best)
            self._judge_heads(now)
        follower.choose_heads_only(now, dials_only and not self._cut_timer.attached, self._adopted_at)
        if not disk_failed:
            self._out += follower.next_jobs(now)
        outvoted = (known.refusal for known in follower.better if follower.outvoted(known, self._me))
        self._diverged = next(outvoted, None)
        self.wake_at = NEVER
        self.state = self._play_round(now)
        self._stopwatch.set_training(now, self.state == "training")
        self._forecast(now)
        self._tell_neighbours(now)
        out, self._out = self._out, []
        return out

    def view(self, now: float) -> View:
        mine, fresh = self._pool.held_of(self._me), dict(self._neighbours.fresh(now))
        unshared = {candidate.id for candidate in mine}.difference(*(s.open for s in fresh.values()))
        awaited: set[str] = set()
        if self._proposer and self.state == "training" and now >= self._cut_timer.first_at:
            awaited = set(self._proposer.awaited(now, self._excused(now))) - {self._me}
        return View(
            now=now,
            state=self.state,
            rules=self._rules,
            tip=self._tip,
            recent_heads=self._recent_heads(),
            candidates=tuple(self._pool.unrefused()),
            paused=self._paused,
            diverged=self._diverged.message if self._diverged else None,
            awaited=frozenset(awaited),
            statuses=MappingProxyType({id_: n.status for id_, n in self._neighbours.items() if n.status}),
            fresh_statuses=MappingProxyType(fresh),
            faults=MappingProxyType(Faults(self._faults)),
            pace=self._pace,
            timing=self._stopwatch.timing(s.follow_s for s in fresh.values() if s.follow_s is not None),
            clock_s=self._stopwatch.clock_s(now),
            grace_s=self._timeouts.grace_s,
            takeover_s=self._timeouts.takeover_s,
            until_cut_s=max(0.0, self._cut_timer.first_at - now) if self.state in _TRAINING else None,
            open_work=sum(candidate.work for candidate in mine),
            lost_cuts=self._lost_cuts,
            handing_over=now < self._cut_timer.last_cut_owed_until or bool(fresh and unshared),
        )

    @property
    def _rules(self) -> Rules:
        return self._validator.rules

    @property
    def _tip(self) -> Head | None:
        return self._follower.tip

    # What peers bring

    def _hear(self, now: float, peer_id: str, status: Status) -> None:
        neighbour = self._neighbours.setdefault(peer_id, Neighbour())
        neighbour.status, neighbour.fresh_until = status, now + self._timeouts.silence_s
        if status.amendments > self._rules.amendments:
            self._send(peer_id, Want(amendments_after=self._rules.amendments))
        if status.tip and self._rules.prefers(status.tip, self._tip):
            self._ask_for_ancestors(peer_id, status.tip)
        elif status.tip and self._tip and status.tip.id == self._tip.id:
            neighbour.doubted = False
            unknown = tuple(id_ for id_ in status.open if id_ not in self._pool.entries)
            if unknown and not self._follower.heads_only:
                self._send(peer_id, Want(candidates=unknown))

    def _receive(self, now: float, peer_id: str, records: Records) -> None:
        for amendment in records.amendments:
            self._amend(now, amendment)
        for head in reversed(records.heads):
            self._meet_head(now, head)
        for candidate in records.candidates:
            self._meet_candidate(now, candidate)
        newest = records.heads[0].head if records.heads else None
        if newest and newest.id in self._follower.tree.known and self._rules.prefers(newest, self._tip):
            self._ask_for_ancestors(peer_id, newest)

    def _meet_head(self, now: float, signed: SignedHead) -> None:
        head = signed.head
        if head.id in self._follower.tree.known or head.amendments > self._rules.amendments:
            return  # the next status brings the amendment, and then this head again
        try:
            self._validator.check_signers(signed)
        except Refusal as refusal:
            self._blame(now, signed.proposer, refusal)
            return
        self._follower.learn(signed)
        if self._tip and head.parent in (self._tip.id, self._tip.parent):
            for candidate in signed.candidates:
                self._meet_candidate(now, candidate)

    def _meet_candidate(self, now: float, signed: SignedCandidate) -> None:
        candidate = signed.candidate
        if candidate.id in self._pool.entries or not self._tip or not within_reach(candidate, self._tip):
            return
        if self._rules.revoked.cover(signed.credential) or self._faults[candidate.author].quarantined(now):
            self._pool.add(now, signed, Stage.REFUSED)
            return
        try:
            self._validator.screen(candidate)
        except Refusal as refusal:
            self._refuse(now, signed, refusal)
            return
        pulls = not (self._disk_failed or self._follower.heads_only)
        if pulls and self._pool.add(now, signed, Stage.FETCHING):
            self._out.append(actions.FetchJob(signed, self._timeouts.patience_s))

    def _amend(self, now: float, signed: SignedAmendment, rollback: SignedHead | None = None) -> None:
        if not self._validator.amend(signed.amendment):
            return
        self._out.append(actions.Amend(signed))
        self._status_at = -NEVER
        self._follower.reconsider()
        if signed.amendment.window:
            self._set_pace()
            self._cut_timer.rewindow(now, self._pace)
        for candidate_id, entry in self._pool.entries.items():
            if self._rules.revoked.cover(entry.signed.credential):
                self._pool.set_stage(candidate_id, Stage.REFUSED)
        if rollback:
            self._follower.learn(rollback).held = True

    # What the learner and the jobs bring

    def _take_cut(self, now: float, order: int, signed: SignedCandidate | None) -> None:
        self._timeouts.note(cut_s=self._cut_timer.answered(now, order))
        in_reach = signed and self._tip and within_reach(signed.candidate, self._tip)
        if signed and in_reach and self._pool.add(now, signed, Stage.HELD):
            self._out.append(actions.Announce(Records(candidates=(signed,))))
            self._status_at = -NEVER
        else:
            self._lose(signed.candidate if signed else None)

    def _lose(self, candidate: Candidate | None) -> None:
        self._lost_cuts += 1
        if candidate:
            self._out.append(actions.WorkLost(candidate))

    def _fetched(self, now: float, candidate_id: str, outcome: Outcome) -> None:
        entry = self._pool.entries.get(candidate_id)
        if entry is None or entry.stage is not Stage.FETCHING:
            return
        if outcome is JobResult.OK:
            self._pool.set_stage(candidate_id, Stage.HELD)
            self._timeouts.note(transfer_s=now - entry.seen_at)
        elif isinstance(outcome, Refusal):
            self._refuse(now, entry.signed, outcome)
        else:
            self._pool.remove(candidate_id)

    def _merged(self, now: float, result: tuple[ArtifactRef, ...] | Outcome) -> None:
        proposal, self._proposal = self._proposal, None
        assert proposal and self._proposer
        recipe = proposal.recipe
        if not self._tip or recipe.parent.id != self._tip.id:
            return  # another head came meanwhile, and a rival would only cost everyone a merge
        if isinstance(result, Refusal):
            self._refuse(now, max(recipe.candidates, key=lambda each: each.candidate.norm), result)
        elif isinstance(result, JobResult):
            self._proposer.not_before = now + self._timeouts.takeover_s
        else:
            head = recipe.head(proposal.amendments, *result)
            passed_over = proposal.passed_over
            if self._rules.protocol.head_names_passed_over:
                head, passed_over = head.replace(passed_over=passed_over or None), ()
            known = self._follower.learn(self._sign(head, recipe.candidates, passed_over))
            known.held = known.valid = True
            self._proposed = head.id

    # What follows from all that

    def _judge_heads(self, now: float) -> None:
        for proposer, refusal in self._follower.judge_heads():
            self._blame(now, proposer, refusal)

    def _adopt(self, now: float, best: HeadEntry) -> None:
        head, old = best.head, self._tip
        if old and self._proposer and head.parent == old.id:
            merged = {each.candidate.id for each in best.signed.candidates}
            for candidate_id, refusal in self._proposer.weighing().left_out.items():
                if candidate_id not in merged:
                    self._refuse(now, self._pool.entries[candidate_id].signed, refusal)
        old_id = old.id if old else None
        ancestors = takewhile(lambda known: known.head.id != old_id, self._follower.tree.line(head.parent))
        self._out.append(actions.Adopt(best.signed, tuple(known.signed for known in ancestors)))
        if head.id == self._proposed:
            self._out.append(actions.Announce(Records(heads=(best.signed,))))
        is_next = old is not None and (head.epoch, head.round) == (old.epoch, old.round + 1)
        trains_on = self.state == "training" and not self._rules.reached(head)
        self._move_to(now, head, cut_first=is_next and trains_on)

    def _move_to(self, now: float, head: Head, cut_first: bool) -> None:
        old, stopwatch = self._tip, self._stopwatch
        context = self._follower.tree.context(head.id)
        stopwatch.reported = reported_timing(context.line[0])
        has_new_pace = self._set_pace()
        if old is None or (head.epoch, head.round) != (old.epoch, old.round):
            stopwatch.next_round(self._cut_timer.since_cut_s(now))
            self._cut_timer.start_round(now, self._pace.window_s, cut_first)
        elif has_new_pace:
            self._cut_timer.rewindow(now, self._pace)
        if old is None or old.epoch != head.epoch or (head.clock_s or 0.0) > stopwatch.clock_s(now):
            stopwatch.set_clock(now, head.clock_s or 0.0)
        self._follower.tip = head
        self._follower.reconsider()
        self._adopted_at, self._status_at = now, -NEVER
        for candidate in self._pool.move_to(context):
            if candidate.author == self._me:
                recent = (part for each in self._recent_heads() for part in each.contributions)
                if not any(candidate.id in part.candidates for part in recent):
                    self._lose(candidate)
        self._proposer = Proposer(now, self._me, context, self._pool, self._neighbours)

    def _set_pace(self) -> bool:
        """Returns whether the window has changed."""
        old, self._pace = self._pace, self._stopwatch.pace(self._rules.window)
        self._timeouts.note(round_s=self._pace.round_s)
        return self._pace.window_s != old.window_s

    def _play_round(self, now: float) -> State:
        """Order this round's cuts and propose its head, unless something is in the way."""
        tip, timer = self._tip, self._cut_timer
        if tip is None:
            return "syncing"
        state = self._obstacle(now, tip)
        if not timer.attached:
            return state or "serving"
        if state or self._rules.reached(tip):
            paused = state != "syncing"
        else:
            backlog = [each for each in self._pool.held_of(self._me) if each.start.round == tip.round]
            paused = len(backlog) >= MAX_BACKLOG
            if not paused:
                timer.tick(now, self._pace.round_s)
                self.wake_at = timer.next_at
            enough_authors = self._propose(now)
            if self._rules.min_peers > 1 and not (enough_authors and self._neighbours):
                state = "waiting_for_peers"
        budget, progress = self._rules.budget, self._rules.progress(tip)
        orders = actions.LearnerOrders(timer.cuts, tip, paused, state == "finished", budget, progress)
        if orders != self._orders:
            self._orders = orders
            self._out.append(orders)
        return state or "training"

    def _obstacle(self, now: float, tip: Head) -> State | None:
        """The state that keeps this node out of the round, if any does."""
        if self._diverged:
            return "diverged"
        if self._paused and not self._rules.reached(tip):
            return "paused"
        if self._follower.syncing(now):
            return "syncing"
        if not self._rules.reached(tip):
            return "paused" if self._disk_failed else None
        # A rival last head may be on its way, and the learner can load only one.
        settled_at = self._adopted_at + self._timeouts.takeover_s
        if now < settled_at:
            self.wake_at = settled_at
            return None
        return None if self._follower.expects_head(now) else "finished"

    def _propose(self, now: float) -> bool:
        """Propose if it is this node's turn. Returns False if the round is overdue for want of authors."""
        assert self._proposer
        cut_at = self._cut_timer.first_at
        if now < cut_at or self._proposal:
            return True
        due_at = self._proposer.due_at(now, cut_at, self._rules, self._timeouts, self._excused(now))
        if due_at is None:
            return now < cut_at + self._timeouts.grace_s and self.state != "waiting_for_peers"
        if now < due_at:
            self.wake_at = min(self.wake_at, due_at)
        elif not self._follower.expects_head(now):
            self._proposal = self._proposer.proposal(self._rules)
            if self._proposal is None:
                return False
            self._out.append(actions.MergeJob(self._proposal.recipe))
        return True

    def _forecast(self, now: float) -> None:
        idle = self.state in ("training", "serving") and not (self._proposal or self._follower.jobs)
        if not idle or self._proposer is None:
            return
        if recipe := self._proposer.forecast(now, self._rules, self._excused(now)):
            self._out.append(actions.ForecastJob(recipe))

    def _tell_neighbours(self, now: float) -> None:
        training = self.state in _TRAINING and self._cut_timer.responsive(now, self._timeouts.grace_s)
        if now >= self._status_at or training != self._said_training:
            self._status_at, self._said_training = now + self._timeouts.status_s, training
            tip = self._tip
            follow_s = None
            if self._rules.protocol.measures and self._cut_timer.attached:
                follow_s = self._stopwatch.follow_s(is_behind=self.state == "syncing")
            status = Status(
                tip=TipSummary(id=tip.id, epoch=tip.epoch, round=tip.round, work=tip.work) if tip else None,
                amendments=self._rules.amendments,
                last_amendment=self._rules.last_amendment,
                training=training,
                open=tuple(entry.candidate.id for entry in self._pool.held()[:MAX_OPEN]),
                lease=self._follower.lease(),
                follow_s=follow_s,
            )
            for peer_id in self._neighbours:
                notice = self._faults[peer_id].notice(now)
                self._send(peer_id, status.replace(notice=notice) if notice else status)
        self.wake_at = min(self.wake_at, self._status_at)

    def _excused(self, now: float) -> set[str]:
        excused = {peer_id for peer_id, faults in self._faults.items() if faults.quarantined(now)}
        if not self._cut_timer.responsive(now, self._timeouts.grace_s):
            excused.add(self._me)
        return excused | self._rules.revoked.peers

    def _recent_heads(self) -> tuple[Head, ...]:
        line = self._follower.tree.line(self._tip.id) if self._tip else ()
        return tuple(known.head for known in islice(line, SUFFIX))

    def _refuse(self, now: float, signed: SignedCandidate, refusal: Refusal) -> None:
        self._pool.add(now, signed, Stage.REFUSED)
        self._blame(now, signed.candidate.author, refusal)

    def _blame(self, now: float, peer_id: str, refusal: Refusal) -> None:
        self._faults.note(now, peer_id, refusal, self._timeouts.memory_s)
        self._out.append(actions.Refused(peer_id, refusal))

    def _ask_for_ancestors(self, peer_id: str, head: Head | TipSummary) -> None:
        if gap := self._follower.tree.gap(head.id):
            just_one = gap == head.id and self._tip is not None and head.round == self._tip.round + 1
            self._send(peer_id, Want(head=gap, depth=1 if just_one else SUFFIX))

    def _send(self, peer_id: str, message: Status | Want) -> None:
        self._out.append(actions.Send(peer_id, message))
