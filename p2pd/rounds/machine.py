"""The round protocol, as one node plays it.

1. One window after adopting a head, cut a candidate and announce it. While no head comes, cut again
   every two windows, and pause after a bounded backlog.
2. Pull every announced candidate.
3. The first in rank proposes when everyone expected has delivered, or after the grace period. Rank k
   proposes k takeover intervals later.
4. Everyone else recomputes that head, and adopts it only if the bytes match and fork choice prefers it.
5. A node that meets a later round before it has cut, cuts first. That candidate counts late.
6. A tip that loses to a heavier one is kept, and a later head joins it as a second parent.

In a crowd, steps 2 and 4 go by stripes instead, as `striping.py` says.
"""

from collections.abc import Callable, Iterable
from itertools import islice, takewhile
from types import MappingProxyType

from p2pd.core.errors import Refusal
from p2pd.core.genesis import Genesis
from p2pd.core.holds import Holds
from p2pd.core.manifest import Manifest
from p2pd.core.presence import Presence, SignedPresence
from p2pd.core.records import Candidate, Head, SignedAmendment, SignedCandidate, SignedHead
from p2pd.core.stripes import UNCAPPED_BANDWIDTH
from p2pd.rounds import actions, events, uplink
from p2pd.rounds.actions import Action, JobResult
from p2pd.rounds.announcer import Announcer
from p2pd.rounds.cut_timer import NEVER, CutTimer
from p2pd.rounds.decisions import Decisions
from p2pd.rounds.faults import Faults
from p2pd.rounds.follower import Follower
from p2pd.rounds.head_maker import IDLE_ROUNDS, HeadMaker, Signs
from p2pd.rounds.intake import Intake
from p2pd.rounds.messages import Records
from p2pd.rounds.neighbours import Neighbour, Neighbours
from p2pd.rounds.pace import Stopwatch, reported_timing
from p2pd.rounds.pool import MAX_PER_AUTHOR, Pool, Stage, within_reach
from p2pd.rounds.presences import Presences
from p2pd.rounds.rules import Rules
from p2pd.rounds.setbacks import is_counted
from p2pd.rounds.striping import Striping
from p2pd.rounds.timeouts import Timeouts
from p2pd.rounds.tree import SUFFIX, HeadEntry
from p2pd.rounds.validity import Validator
from p2pd.rounds.view import State, View
from p2pd.rounds.weighing import MAX_BACKLOG

_TRAINING = ("training", "waiting_for_peers")


class Machine:
    """Owns all that a node knows of the rounds. `now` is its driver's monotonic clock.

    The driver calls `restore` once. Then it calls `handle` for each event and `poll`, carries out the
    actions in order, and polls again by `wake_at`. Everyone else reads a `view`.
    """

    def __init__(self, manifest: Manifest, genesis: Genesis, me: str, signer: Signs, holds: Holds) -> None:
        self.state: State = "syncing"
        self._me = me
        self._signer = signer
        self._validator = Validator(manifest, genesis)
        self._stopwatch = Stopwatch(self._validator.max_delta_bytes)
        self._pace = self._stopwatch.pace(self._rules.window)
        self._timeouts = Timeouts(self._pace.round_s)
        self._pool = Pool(holds)
        self._decisions = Decisions(me, self._pool, self._timeouts)
        self._neighbours = Neighbours()
        self._follower = Follower(self._validator, self._timeouts, self._pool, self._neighbours, holds)
        self._branches = self._follower.branches
        self._presences = Presences()
        parts = self._validator, self._timeouts, self._pool, self._follower, self._neighbours
        self._striping = Striping(me, signer.intent, *parts, self._decisions)
        self._intake = Intake(*parts, self._presences, self._decisions, self._striping)
        self._maker = HeadMaker(me, signer, *parts, self._presences, self._decisions, self._striping)
        self._announcer = Announcer(me, *parts, self._presences, self._decisions, self._striping)
        self._cut_timer = CutTimer()
        self._paused = False
        self._diverged: Refusal | None = None  # of a head that most authors build on
        self._adopted_at = -NEVER
        self._said_present: str | None = None  # on this tip
        self._undelivered: list[Candidate] = []
        self._orders: actions.LearnerOrders | None = None

    @property
    def wake_at(self) -> float:
        return self._decisions.wake_at

    def restore(
        self,
        now: float,
        amendments: Iterable[SignedAmendment],
        line: list[SignedHead],
        candidates: Iterable[SignedCandidate],
        stored: Callable[[str], bool],
        displaced: Iterable[SignedHead] = (),
        done: SignedPresence | None = None,
        cut_work: int = 0,
    ) -> None:
        """Resume from the ledger. `line` is the tip and its ancestors, newest first."""
        self._decisions.own_work.cut = cut_work
        for signed in amendments:
            self._validator.amend(signed.amendment)
        self._set_pace()
        if done:
            self._presences.add(done)
        if not line:
            return
        for head in reversed(line):
            known = self._follower.learn(head)
            known.valid, known.held = True, all(stored(ref.id) for ref in head.head.artifacts)
        for each in sorted(candidates, key=lambda each: line[0].head.has_counted(each.candidate)):
            if within_reach(each.candidate, line[0].head) and stored(each.candidate.delta.id):
                revoked = self._rules.revoked.cover(each.credential)
                self._pool.add(now, each, Stage.REFUSED if revoked else Stage.HELD)
        self._move_to(now, line[0].head, cut_first=False)
        self._branches.move_to(line[0].head, displaced)

    def handle(self, now: float, event: events.MachineEvent) -> None:
        match event:
            case events.StatusHeard(peer_id, status):
                self._intake.hear(now, peer_id, status)
            case events.RecordsReceived(peer_id, records):
                for amendment in records.amendments:
                    self._amend(now, amendment)
                self._intake.receive(now, peer_id, records)
            case events.ListedWanted(peer_id, candidate_ids):
                self._intake.answer(peer_id, candidate_ids)
            case events.PeerConnected(peer_id):
                self._neighbours.setdefault(peer_id, Neighbour())
                self._announcer.hurry()
            case events.PeerDisconnected(peer_id):
                self._neighbours.pop(peer_id, None)
            case events.PeerRefused(peer_id, refusal):
                self._decisions.blame(now, peer_id, refusal)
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
            case events.LearnerDone(offset):
                self._say_present(offset)
            case events.LearnerTimed():
                self._stopwatch.learner = event
                if self._set_pace():
                    self._cut_timer.rewindow(now, self._pace)
            case events.CutAnswered(order, signed):
                self._take_cut(now, order, signed)
            case events.ArtifactsLost(artifact_ids):
                self._note_damage(now, self._pool.forget(artifact_ids))
                self._follower.forget(artifact_ids)
            case events.Fetched(candidate_id, outcome):
                self._intake.fetched(now, candidate_id, outcome)
            case events.Merged(result):
                self._maker.merged(now, result)
            case events.Followed(head_id, outcome):
                proposer = self._follower.followed(now, head_id, outcome).proposer
                if isinstance(outcome, Refusal):
                    self._decisions.blame(now, proposer, outcome)
            case events.BranchScreened(head_id, outcome):
                self._decisions.put(*self._branches.screened(now, head_id, outcome))
                if outcome is JobResult.OK:
                    self._announcer.hurry()
            case events.Reduced(verdict):
                self._maker.reduced(now, verdict)
            case events.SuspectChecked(job, outcome):
                self._striping.checked(now, job, outcome)
            case events.FollowTimed(follow_s):
                self._stopwatch.followed(follow_s)
            case events.MergeTimed(merge_s):
                self._timeouts.note(merge_s=merge_s)

    def poll(
        self, now: float, *, disk_failed: bool, dials_only: bool, bandwidth: int = UNCAPPED_BANDWIDTH
    ) -> list[Action]:
        """With `dials_only`, no neighbour has dialled this node, so it is nobody's hub.

        `bandwidth` is the bytes a second with which it can reduce stripes.
        """
        only_follows = dials_only and not self._cut_timer.attached
        self._striping.bandwidth = 0 if only_follows else bandwidth
        self._intake.disk_failed = disk_failed
        follower = self._follower
        self._judge_heads(now)
        if best := next((known for known in follower.better if known.held), None):
            self._adopt(now, best)
            self._judge_heads(now)
        self._striping.review(now)
        follower.choose_heads_only(now, only_follows and not self._striping.is_on, self._adopted_at)
        if not disk_failed:
            self._decisions.put(*follower.next_jobs(now))
            self._decisions.put(*self._branches.next_actions(now, self._neighbours))
        outvoted = (known.refusal for known in follower.better if follower.outvoted(known, self._me))
        self._diverged = next(outvoted, None)
        self._decisions.wake_at = NEVER
        self._undelivered = self._slow_to_leave(now) or self._striping.passed_by()
        if self._tip and self._rules.protocol.tallies and not disk_failed:
            self._maker.remake(now)
        self.state = self._play_round(now)
        self._stopwatch.set_training(now, self.state == "training")
        if self.state in ("training", "serving"):
            self._maker.forecast(now, self._excused(now))
        self._tell_neighbours(now)
        return self._decisions.take()

    def view(self, now: float) -> View:
        mine, fresh = self._pool.held_open_by(self._me), dict(self._neighbours.fresh(now))
        unshared = {candidate.id for candidate in mine}.difference(*(s.open for s in fresh.values()))
        awaited: set[str] = set()
        if self.state == "training" and now >= self._cut_timer.first_at:
            awaited = set(self._maker.proposer.awaited(now, self._excused(now))) - {self._me}
        return View(
            now=now,
            state=self.state,
            rules=self._rules,
            tip=self._tip,
            recent_heads=self._recent_heads(),
            candidates=(*self._striping.unpooled(), *self._pool.unrefused()),
            paused=self._paused,
            diverged=self._diverged.message if self._diverged else None,
            awaited=frozenset(awaited),
            statuses=MappingProxyType({id_: n.status for id_, n in self._neighbours.items() if n.status}),
            fresh_statuses=MappingProxyType(fresh),
            leases=self._neighbours.leases(now) | self._announcer.offered_rounds(now),
            faults=MappingProxyType(Faults(self._decisions.faults)),
            pace=self._pace,
            timing=self._stopwatch.timing(status.trainer for status in fresh.values() if status.trainer),
            clock_s=self._stopwatch.clock_s(now),
            grace_s=self._timeouts.grace_s,
            takeover_s=self._timeouts.takeover_s,
            until_cut_s=max(0.0, self._cut_timer.first_at - now) if self.state in _TRAINING else None,
            cut_work=self._decisions.own_work.cut,
            open_work=self._open_work(),
            setbacks=self._decisions.own_work.setbacks(),
            displaced=tuple((head, self._branches.why_not(head.id)) for head in self._branches.displaced),
            overruled=self._validator.amendments.overruled(),
            handing_over=now < self._cut_timer.last_cut_owed_until or bool(fresh and unshared),
            bandwidth=self._striping.reported_bandwidth,
        )

    @property
    def _rules(self) -> Rules:
        return self._validator.rules

    @property
    def _tip(self) -> Head | None:
        return self._follower.tip

    # What the owner, the learner and the jobs bring

    def _amend(self, now: float, signed: SignedAmendment, rollback: SignedHead | None = None) -> None:
        if not self._validator.amend(signed.amendment):
            return
        self._decisions.put(actions.Amend(signed))
        self._announcer.hurry()
        self._follower.reconsider()
        if self._set_pace() or signed.amendment.window:
            self._cut_timer.rewindow(now, self._pace)
        if signed.amendment.finish:
            self._cut_timer.hurry(now)
        for candidate_id, entry in self._pool.entries.items():
            if self._rules.revoked.cover(entry.signed.credential):
                self._pool.set_stage(candidate_id, Stage.REFUSED)
        if rollback:
            self._follower.learn(rollback).held = True

    def _take_cut(self, now: float, order: int, signed: SignedCandidate | None) -> None:
        self._timeouts.note(cut_s=self._cut_timer.answered(now, order))
        self._decisions.own_work.cut += signed.candidate.work if signed else 0
        in_reach = signed and self._tip and within_reach(signed.candidate, self._tip)
        if signed and in_reach and self._pool.add(now, signed, Stage.HELD):
            if not (self._striping.is_on and self._tip and self._tip.stripes):  # or it goes with the status
                self._decisions.put(actions.Announce(Records(candidates=(signed,))))
            self._announcer.hurry()
        elif signed:
            self._give_up(signed.candidate)
        else:
            self._decisions.own_work.note_loss("dropped")

    def _note_damage(self, now: float, gone: list[Candidate]) -> None:
        """Of open candidates whose files this node has lost. A neighbour that has one offers it again."""
        elsewhere = {id_ for _, status in self._neighbours.fresh(now) for id_ in status.open}
        for candidate in gone:
            if candidate.author == self._me and candidate.id not in elsewhere:
                self._decisions.lose(candidate, "damaged")

    def _say_present(self, done_at: int | None) -> None:
        if (tip := self._tip) and self._rules.protocol.tallies:
            presence = Presence(
                run=tip.run, author=self._me, epoch=tip.epoch, round=tip.round, done_at=done_at
            )
            signed = self._signer.presence(presence)
            self._presences.add(signed)
            if done_at is not None:
                self._decisions.put(actions.KeepDone(signed))
            self._decisions.put(actions.Announce(Records(presences=(signed,))))

    # What follows from all that

    def _judge_heads(self, now: float) -> None:
        for proposer, refusal in self._follower.judge_heads():
            self._decisions.blame(now, proposer, refusal)

    def _adopt(self, now: float, best: HeadEntry) -> None:
        head, old, tree = best.head, self._tip, self._follower.tree
        if old and head.parent == old.id:
            self._refuse_outliers(now, best.signed)
        old_id = old.id if old else None
        ancestors = tuple(takewhile(lambda known: known.head.id != old_id, tree.line(head.parent)))
        left = [tree.known[old.id].signed] if old and head.parent != old.id else []
        self._branches.move_to(head, left)
        displaced = tuple(each.id for each in self._branches.displaced)
        self._decisions.put(actions.Adopt(best.signed, tuple(known.signed for known in ancestors), displaced))
        if head.id == self._maker.last_made:
            self._decisions.put(actions.Announce(Records(heads=(best.signed,))))
        if old:
            self._decisions.own_work.note_move(old, [known.signed for known in (*reversed(ancestors), best)])
        self._move_to(now, head, cut_first=old is not None and self._cuts_first(now, old, head))

    def _refuse_outliers(self, now: float, child: SignedHead) -> None:
        """Those that the tip's child has left out, as this node would have."""
        merged = {each.candidate.id for each in child.candidates}
        if all(entry.candidate.id in merged for entry in self._pool.usable()):
            return
        for candidate_id, refusal in self._maker.proposer.weighing(self._rules).left_out.items():
            if candidate_id not in merged:
                self._decisions.refuse(now, self._pool.entries[candidate_id].signed, refusal)

    def _cuts_first(self, now: float, old: Head, head: Head) -> bool:
        """So that the steps in hand go out with the head that they started from."""
        if head.epoch != old.epoch or self._rules.reached(head) or self._undelivered:
            return False
        if self.state == "training" and head.round == old.round + 1:
            return True
        # A node that never catches up would else never cut.
        has_room = len(self._pool.held_by(self._me)) < MAX_PER_AUTHOR // 2
        is_due = self.state in ("training", "syncing") and now >= self._cut_timer.first_at
        return self._rules.protocol.tallies and has_room and is_due

    def _move_to(self, now: float, head: Head, cut_first: bool) -> None:
        old, stopwatch = self._tip, self._stopwatch
        context = self._follower.tree.context(head.id)
        self._follower.tip = head
        stopwatch.reported = reported_timing(context.line)
        has_new_pace = self._set_pace()
        if old is None or (head.epoch, head.round) != (old.epoch, old.round):
            stopwatch.next_round(self._cut_timer.since_cut_s(now))
            self._cut_timer.start_round(now, self._pace.window_s, cut_first)
        elif has_new_pace:
            self._cut_timer.rewindow(now, self._pace)
        if old is None or old.epoch != head.epoch or (head.clock_s or 0.0) > stopwatch.clock_s(now):
            stopwatch.set_clock(now, head.clock_s or 0.0)
        self._follower.reconsider()
        self._adopted_at = now
        self._announcer.hurry()
        in_step = self.state != "syncing" and old is not None and head.parent == old.id
        for candidate in self._pool.move_to(context, lambda each: in_step and each not in self._undelivered):
            is_own, displaced = candidate.author == self._me, self._branches.displaced
            if is_own and not is_counted(candidate, self._recent_heads(), displaced):
                self._give_up(candidate)
        self._striping.move_to(now, context.line[0], old)
        self._maker.move_to(now, context)

    def _give_up(self, candidate: Candidate) -> None:
        is_of_this_epoch = self._tip and self._tip.epoch == candidate.start.epoch
        self._decisions.lose(candidate, "too_old" if is_of_this_epoch else "old_epoch")

    def _open_work(self) -> int:
        """This node's that could yet join the chain, as candidates or in a branch."""
        if self._tip is None or not self._rules.protocol.tallies:
            return sum(candidate.work for candidate in self._pool.held_open_by(self._me))
        branches = [head for head in self._branches.displaced if not self._branches.why_not(head.id)]
        return self._decisions.own_work.still_open(self._pool.held_by(self._me), self._tip, branches)

    def _set_pace(self) -> bool:
        """Returns whether the window has changed."""
        run_s = self._rules.expected_run_s(self._tip) if self._tip else None
        old, self._pace = self._pace, self._stopwatch.pace(self._rules.window, run_s)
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
            backlog = [each for each in self._pool.held_open_by(self._me) if each.start.round == tip.round]
            paused = len(backlog) >= MAX_BACKLOG
            # A learner takes no order to cut that comes with its first orders, so wait until it is timed.
            if self._rules.ends_after is not None and now < timer.first_at and self._stopwatch.learner:
                timer.hurry(now)
            # A second cut could not join the striped head that is being made, and would slow it down.
            is_in_vain = bool(backlog) and self._striping.is_under_way(now)
            if not (paused or self._undelivered or is_in_vain):
                timer.tick(now, self._pace.round_s)
                self._decisions.wake_by(timer.next_at)
            state = self._take_part(now, tip)
        budget, progress = self._rules.budget, self._rules.progress(tip)
        rate = self._validator.rules_of(tip).learning_rate
        orders = actions.LearnerOrders(timer.cuts, tip, paused, state == "finished", budget, progress, rate)
        if orders != self._orders:
            self._orders = orders
            self._decisions.put(orders)
        return state or "training"

    def _take_part(self, now: float, tip: Head) -> State | None:
        rules = self._rules
        if rules.min_peers > 1 and self._said_present != tip.id and self._lags_in_steps(tip):
            self._said_present = tip.id
            self._say_present(None)
        enough_authors = self._propose(now)
        if rules.min_peers == 1 or (enough_authors and self._neighbours):
            return None
        is_enough_alone = len(self._maker.proposer.present(rules) | {self._me}) >= rules.min_peers
        return None if is_enough_alone else "waiting_for_peers"

    def _lags_in_steps(self, tip: Head) -> bool:
        """Whether a step outlasts the round here, and waiting for it would cost more than it brings."""
        learner, round_s = self._stopwatch.learner, self._pace.round_s
        most = max(
            (part.work / len(part.candidates) for part in tip.contributions if part.author != self._me),
            default=0,
        )
        return learner is not None and learner.step_s > round_s and 2 * learner.work_per_s * round_s < most

    def _slow_to_leave(self, now: float) -> list[Candidate]:
        if not any(each.status and each.status.arriving for each in self._neighbours.values()):
            return []
        statuses = [status for _, status in self._neighbours.fresh(now)]
        found = uplink.undelivered(self._pool.held_by(self._me), statuses, self._follower.tree)
        work_per_s = self._stopwatch.learner.work_per_s if self._stopwatch.learner else 0.0
        if found and uplink.does_most_work(self._me, work_per_s, statuses, self._recent_heads()):
            return []
        return found

    def _obstacle(self, now: float, tip: Head) -> State | None:
        """The state that keeps this node out of the round, if any does."""
        if self._diverged:
            return "diverged"
        if self._paused and not self._rules.reached(tip):
            return "paused"
        if self._follower.syncing(now):
            return "syncing"
        if not self._rules.reached(tip):
            return "paused" if self._intake.disk_failed else None
        # A rival last head may be on its way, and the learner can load only one.
        settled_at = self._adopted_at + self._timeouts.takeover_s
        if now < settled_at:
            self._decisions.wake_by(settled_at)
            return None
        is_being_made = self._maker.is_busy or now < self._striping.others_until
        if self._striping.keeps_failing:  # perhaps for good, so the run does not wait for further tries
            is_being_made = False
        if is_being_made or self._follower.expects_head(now) or self._expects_work(now):
            return None
        return "finished"

    def _expects_work(self, now: float) -> bool:
        """Whether more is on its way into the last head."""
        gives_up_at = self._adopted_at + IDLE_ROUNDS * self._timeouts.patience_s
        if not self._rules.protocol.tallies or now >= gives_up_at:
            return False
        trainers = (status.trainer for _, status in self._neighbours.fresh(now) if status.trainer)
        is_owed = self._owes_cut(now) or any(trainer.owes_cut for trainer in trainers)
        is_open = self._pool.is_fetching() or (bool(self._pool.usable()) and not self._maker.nothing_fits)
        return is_owed or is_open or self._branches.is_waiting()

    def _owes_cut(self, now: float) -> bool:
        step_s = self._stopwatch.learner.step_s if self._stopwatch.learner else 0.0
        return self._cut_timer.is_owed(now, 2 * step_s + self._timeouts.grace_s)

    def _propose(self, now: float) -> bool:
        """Propose if it is this node's turn. Returns False if the round is overdue for want of authors."""
        cut_at = self._cut_timer.first_at
        if now < cut_at or self._maker.is_busy or self._undelivered or now < self._striping.others_until:
            return True
        if self._maker.propose(now, cut_at, self._excused(now)):
            return True
        return now < cut_at + self._timeouts.grace_s and self.state != "waiting_for_peers"

    def _tell_neighbours(self, now: float) -> None:
        timer, announcer = self._cut_timer, self._announcer
        is_responsive = timer.responsive(now, self._timeouts.grace_s) and not self._undelivered
        training = self.state in _TRAINING and is_responsive
        if announcer.is_due(now, training):
            trainer = self._stopwatch.trainer(self.state == "syncing", self._owes_cut(now))
            announcer.send(now, training=training, trainer=trainer, has_learner=timer.attached)
        self._decisions.wake_by(announcer.due_at)

    def _excused(self, now: float) -> set[str]:
        excused = {peer_id for peer_id, faults in self._decisions.faults.items() if faults.quarantined(now)}
        if not self._cut_timer.responsive(now, self._timeouts.grace_s):
            excused.add(self._me)
        return excused | self._rules.revoked.peers

    def _recent_heads(self) -> tuple[Head, ...]:
        line = self._follower.tree.line(self._tip.id) if self._tip else ()
        return tuple(known.head for known in islice(line, SUFFIX))
