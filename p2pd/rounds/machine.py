"""The round protocol, as one node plays it.

1. One window after adopting a head, cut a candidate and announce it. While no head comes, cut again
   every two windows, and pause after a bounded backlog.
2. Pull every announced candidate at once.
3. The first in rank proposes when everyone expected has delivered, or after the grace period. Rank k
   proposes k takeover intervals later.
4. Everyone else recomputes that head, and adopts it only if the bytes match and fork choice prefers it.
5. A node that meets a later round before it has cut, cuts first. That candidate counts late.

The host calls a method for each thing that happens, then `poll`, and carries out the actions in order.
It calls `poll` again by `wake_at`. Records are signature-checked before they come here, and `now` is the
host's monotonic clock.
"""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Literal

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.genesis import Genesis
from p2pd.core.manifest import Manifest
from p2pd.core.records import Head, SignedAmendment, SignedCandidate, SignedHead
from p2pd.rounds import actions
from p2pd.rounds.actions import Action, JobResult, Outcome
from p2pd.rounds.cut_timer import NEVER, CutTimer
from p2pd.rounds.faults import Faults
from p2pd.rounds.follower import Follower
from p2pd.rounds.messages import MAX_OPEN, Records, Status, TipSummary, Want
from p2pd.rounds.neighbours import Neighbour, Neighbours
from p2pd.rounds.pool import Pool, Stage, within_reach
from p2pd.rounds.proposer import Proposal, Proposer
from p2pd.rounds.rules import Rules
from p2pd.rounds.timeouts import Timeouts
from p2pd.rounds.tree import SUFFIX, HeadEntry
from p2pd.rounds.validity import Validator
from p2pd.rounds.weighing import MAX_BACKLOG

State = Literal["syncing", "waiting_for_peers", "training", "serving", "paused", "diverged", "finished"]
Sign = Callable[[Head, tuple[SignedCandidate, ...], tuple[str, ...]], SignedHead]


class Machine:
    def __init__(self, manifest: Manifest, genesis: Genesis, me: str, sign: Sign) -> None:
        self.validator = Validator(manifest, genesis)
        self.timeouts = Timeouts(self.rules.window_s)
        self.pool = Pool()
        self.faults = Faults()
        self.neighbours = Neighbours()
        self.follower = Follower(self.validator, self.timeouts, self.pool, self.neighbours)
        self.paused = False  # by the operator
        self.state: State = "syncing"
        self.diverged: HeadEntry | None = None  # a refused head that most authors build on
        self.wake_at = -NEVER
        self._me = me
        self._sign = sign
        self._disk_failed = self._dials_only = False
        self._cut_timer = CutTimer()
        self._proposer: Proposer | None = None
        self._proposal: Proposal | None = None
        self._proposed: str | None = None
        self._adopted_at = -NEVER
        self._status_at = -NEVER
        self._said_training = False
        self._direction: actions.LearnerOrders | None = None
        self._out: list[Action] = []

    @property
    def rules(self) -> Rules:
        return self.validator.rules

    @property
    def tip(self) -> Head | None:
        return self.follower.tip

    def restore(
        self,
        now: float,
        amendments: Iterable[SignedAmendment],
        line: list[SignedHead],
        candidates: Iterable[SignedCandidate],
        holds: Callable[[ArtifactRef], bool],
    ) -> None:
        """Resume from the ledger. `line` is the tip and its ancestors, newest first."""
        for signed in amendments:
            self.validator.amend(signed.amendment)
        self.timeouts.note(window_s=self.rules.window_s)
        for head in reversed(line):
            known = self.follower.learn(head)
            known.valid, known.held = True, all(map(holds, head.head.artifacts))
        for candidate in candidates:
            if line and within_reach(candidate.candidate, line[0].head) and holds(candidate.candidate.delta):
                revoked = self.rules.revoked.cover(candidate.credential)
                self.pool.add(now, candidate, Stage.REFUSED if revoked else Stage.HELD)
        if line:
            self._move_to(now, line[0].head, cut_first=False)

    # What the network brings

    def connected(self, peer_id: str) -> None:
        self.neighbours.setdefault(peer_id, Neighbour())
        self._status_at = -NEVER

    def disconnected(self, peer_id: str) -> None:
        self.neighbours.pop(peer_id, None)

    def heard(self, now: float, peer_id: str, status: Status) -> None:
        neighbour = self.neighbours.setdefault(peer_id, Neighbour())
        neighbour.status, neighbour.fresh_until = status, now + self.timeouts.silence_s
        if status.amendments > self.rules.amendments:
            self._send(peer_id, Want(amendments_after=self.rules.amendments))
        if status.tip and self.rules.prefers(status.tip, self.tip):
            self._ask_for_ancestors(peer_id, status.tip.id, status.tip.round)
        elif status.tip and self.tip and status.tip.id == self.tip.id:
            neighbour.doubted = False
            unknown = tuple(id_ for id_ in status.open if id_ not in self.pool.entries)
            if unknown and not self.follower.heads_only:
                self._send(peer_id, Want(candidates=unknown))

    def received(self, now: float, peer_id: str, records: Records) -> None:
        for amendment in records.amendments:
            self.amend(now, amendment)
        for head in reversed(records.heads):
            self._meet_head(now, head)
        for candidate in records.candidates:
            self._meet_candidate(now, candidate)
        newest = records.heads[0].head if records.heads else None
        if newest and newest.id in self.follower.tree.known and self.rules.prefers(newest, self.tip):
            self._ask_for_ancestors(peer_id, newest.id, newest.round)

    def blame(self, now: float, peer_id: str, refusal: Refusal) -> None:
        self.faults.note(now, peer_id, refusal, self.timeouts.memory_s)
        self._out.append(actions.Refused(peer_id, refusal))

    # What this node does

    def amend(self, now: float, signed: SignedAmendment, rollback: SignedHead | None = None) -> None:
        """`rollback` is the head that the amendment names, if this node holds its bytes."""
        if not self.validator.amend(signed.amendment):
            return
        self._out.append(actions.Amend(signed))
        self._status_at = -NEVER
        self.follower.reconsider()
        if signed.amendment.window:
            self.timeouts.note(window_s=self.rules.window_s)
            self._cut_timer.rewindow(now, self.rules.window_s)
        for candidate_id, entry in self.pool.entries.items():
            if self.rules.revoked.cover(entry.signed.credential):
                self.pool.set_stage(candidate_id, Stage.REFUSED)
        if rollback:
            self.follower.learn(rollback).held = True

    def attached(self, now: float) -> None:
        self._cut_timer.attach(now, self.rules.window_s)
        self._direction = None

    def detached(self) -> None:
        self._cut_timer.attached = False

    def observe(self, *, disk_failed: bool, dials_only: bool) -> None:
        """With `dials_only`, no neighbour has dialled this node, so it is nobody's hub."""
        self._disk_failed, self._dials_only = disk_failed, dials_only

    def pause(self) -> bool:
        """Cut the work in hand and train no more until `resume`. Returns whether a cut is to come."""
        in_hand = self._cut_timer.attached and self._direction is not None and not self._direction.paused
        self._cut_timer.cuts += in_hand
        self.paused = True
        return in_hand

    def resume(self) -> None:
        self.paused = False

    def cut(self, now: float, signed: SignedCandidate | None) -> None:
        """The learner answered an order to cut: with a candidate that is in the ledger, or with a reset."""
        self.timeouts.note(cut_s=self._cut_timer.answered(now))
        if signed is None:
            return
        if self.tip and within_reach(signed.candidate, self.tip) and self.pool.add(now, signed, Stage.HELD):
            self._out.append(actions.Announce(Records(candidates=(signed,))))
            self._status_at = -NEVER
        else:
            self._out.append(actions.Lost(signed.candidate))

    def dropped(self, artifact_ids: set[str]) -> None:
        """The store no longer holds these. A neighbour that has such a candidate will offer it again."""
        for candidate_id, entry in list(self.pool.entries.items()):
            if entry.candidate.delta.id in artifact_ids and entry.stage is Stage.HELD:
                self.pool.remove(candidate_id)
        for known in self.follower.tree.known.values():
            if known.head is not self.tip and any(ref.id in artifact_ids for ref in known.head.artifacts):
                known.held = False
        self.follower.reconsider()

    def in_use(self) -> list[ArtifactRef]:
        """What must not be pruned, besides what the ledger's chain names."""
        refs = [candidate.delta for candidate in self.pool.unrefused()]
        heads = [known.head for known in self.follower.just_held()] + ([self.tip] if self.tip else [])
        for job in self.follower.jobs.values():
            heads += (
                [job.signed.head, job.parent] if isinstance(job, actions.RecomputeJob) else [job.signed.head]
            )
            refs += [each.candidate.delta for each in job.signed.candidates]
        return refs + [ref for head in heads for ref in head.artifacts]

    # What jobs report

    def fetched(self, now: float, candidate_id: str, outcome: Outcome) -> None:
        entry = self.pool.entries.get(candidate_id)
        if entry is None or entry.stage is not Stage.FETCHING:
            return
        if outcome is JobResult.OK:
            self.pool.set_stage(candidate_id, Stage.HELD)
            self.timeouts.note(transfer_s=now - entry.seen_at)
        elif isinstance(outcome, Refusal):
            self._refuse(now, entry.signed, outcome)
        else:
            self.pool.remove(candidate_id)

    def merged(self, now: float, result: tuple[ArtifactRef, ArtifactRef | None] | Outcome) -> None:
        """`result` is the weights and the momentum, unless the merge failed."""
        proposal, self._proposal = self._proposal, None
        assert proposal and self._proposer
        merge = proposal.merge
        if not self.tip or merge.parent.id != self.tip.id:
            return  # another head came meanwhile, and a rival would only cost everyone a merge
        if isinstance(result, Refusal):
            self._refuse(now, max(merge.candidates, key=lambda each: each.candidate.norm), result)
        elif isinstance(result, JobResult):
            self._proposer.not_before = now + self.timeouts.takeover_s
        else:
            head = merge.parent.replace(
                round=merge.parent.round + 1,
                parent=merge.parent.id,
                amendments=proposal.amendments,
                contributions=merge.contributions,
                work=merge.parent.work + sum(part.work for part in merge.contributions),
                weights=result[0],
                momentum=result[1],
            )
            known = self.follower.learn(self._sign(head, merge.candidates, proposal.passed_over))
            known.held = known.valid = True
            self._proposed = head.id

    def followed(self, now: float, head_id: str, outcome: Outcome) -> None:
        signed = self.follower.followed(now, head_id, outcome)
        if isinstance(outcome, Refusal):
            self.blame(now, signed.proposer, outcome)

    def merge_took(self, merge_s: float) -> None:
        self.timeouts.note(merge_s=merge_s)

    # What follows from all that

    def poll(self, now: float) -> list[Action]:
        better = self._adopt_best(now)
        self.follower.choose_thrift(now, self._dials_only and not self._cut_timer.attached, self._adopted_at)
        if not self._disk_failed:
            self._out += self.follower.next_jobs(now, better)
        self.diverged = next((known for known in better if self.follower.outvoted(known, self._me)), None)
        self.wake_at = NEVER
        self.state = self._play_round(now)
        self._tell_neighbours(now)
        out, self._out = self._out, []
        return out

    def awaited(self, now: float) -> set[str]:
        """Whom this round is waiting for."""
        if self._proposer is None or now < self._cut_timer.first_at or self.state != "training":
            return set()
        return self._proposer.awaited(now, self._excused(now)) - {self._me}

    def forecast(self, now: float) -> actions.MergeJob | None:
        """The likely next head. A host may merge it meanwhile, to have the answer to `RecomputeJob` ready."""
        idle = self.state in ("training", "serving") and not (self._proposal or self.follower.jobs)
        if self._proposer is None or not idle:
            return None
        return self._proposer.forecast(now, self.rules, self._excused(now))

    def unshared(self, now: float) -> bool:
        """Whether a candidate of this node's would go offline with it, though a neighbour could take it."""
        held = [set(status.open) for _, status in self.neighbours.fresh(now)]
        mine = {candidate.id for candidate in self.pool.held_of(self._me)}
        return bool(held and mine.difference(*held))

    def recent_heads(self) -> list[Head]:
        """The tip and its ancestors, newest first."""
        return (
            [known.head for known in islice(self.follower.tree.line(self.tip.id), SUFFIX)] if self.tip else []
        )

    def until_cut_s(self, now: float) -> float | None:
        training = self.state in ("training", "waiting_for_peers")
        return max(0.0, self._cut_timer.first_at - now) if training else None

    def _adopt_best(self, now: float) -> list[HeadEntry]:
        def judged() -> list[HeadEntry]:
            return self.follower.better(lambda peer_id, refusal: self.blame(now, peer_id, refusal))

        best = next((known for known in judged() if known.held), None)
        if best is None:
            return judged()
        head, old = best.head, self.tip
        if old and self._proposer and head.parent == old.id:
            merged = {each.candidate.id for each in best.signed.candidates}
            for candidate_id, refusal in self._proposer.weighing().left_out.items():
                if candidate_id not in merged:
                    self._refuse(now, self.pool.entries[candidate_id].signed, refusal)
        ancestors = list(self.follower.tree.line(head.parent))
        stop = next((at for at, known in enumerate(ancestors) if old and known.head.id == old.id), None)
        self._out.append(actions.Adopt(best.signed, tuple(known.signed for known in ancestors[:stop])))
        if head.id == self._proposed:
            self._out.append(actions.Announce(Records(heads=(best.signed,))))
        next_round = old is not None and (head.epoch, head.round) == (old.epoch, old.round + 1)
        self._move_to(
            now, head, cut_first=next_round and self.state == "training" and not self.rules.reached(head)
        )
        return judged()

    def _move_to(self, now: float, head: Head, cut_first: bool) -> None:
        old, tree = self.tip, self.follower.tree
        if old is None or (head.epoch, head.round) != (old.epoch, old.round):
            self._cut_timer.start_round(now, self.rules.window_s, cut_first)
        self.follower.tip = head
        self.follower.reconsider()
        self._adopted_at, self._status_at = now, -NEVER
        context = tree.context(head.id)
        self._proposer = Proposer(now, self._me, context, self.pool, self.neighbours)
        for candidate in self.pool.move_to(context):
            if candidate.author == self._me:
                recent = (part for each in self.recent_heads() for part in each.contributions)
                if not any(candidate.id in part.candidates for part in recent):
                    self._out.append(actions.Lost(candidate))

    def _play_round(self, now: float) -> State:
        tip, cutter = self.tip, self._cut_timer
        if tip is None:
            return "syncing"
        state: State = "training" if cutter.attached else "serving"
        paused = True
        if self.diverged:
            state = "diverged"
        elif self.paused and not self.rules.reached(tip):
            state = "paused"
        elif self.follower.syncing(now):
            state, paused = "syncing", False
        elif self.rules.reached(tip):
            # A rival last head may be on its way, and the learner can load only one.
            settled_at = self._adopted_at + self.timeouts.takeover_s
            if now < settled_at:
                self.wake_at = settled_at
            elif not self.follower.expects_head(now):
                state = "finished"
        elif self._disk_failed:
            state = "paused"
        elif cutter.attached:
            paused = sum(c.start.round == tip.round for c in self.pool.held_of(self._me)) >= MAX_BACKLOG
            if not paused:
                cutter.tick(now, self.rules.window_s)
                self.wake_at = cutter.next_at
            if (not self._propose(now) or not self.neighbours) and self.rules.min_peers > 1:
                state = "waiting_for_peers"
        direction = actions.LearnerOrders(cutter.cuts, tip, paused, state == "finished", self.rules.count)
        if cutter.attached and direction != self._direction:
            self._direction = direction
            self._out.append(direction)
        return state

    def _propose(self, now: float) -> bool:
        """Propose if it is this node's turn. Returns False if the round is overdue for want of authors."""
        assert self._proposer
        cut_at = self._cut_timer.first_at
        if now < cut_at or self._proposal:
            return True
        due_at = self._proposer.due_at(now, cut_at, self.rules, self.timeouts, self._excused(now))
        if due_at is None:
            return now < cut_at + self.timeouts.grace_s and self.state != "waiting_for_peers"
        if now < due_at:
            self.wake_at = min(self.wake_at, due_at)
        elif not self.follower.expects_head(now):
            self._proposal = self._proposer.proposal(self.rules)
            if self._proposal is None:
                return False
            self._out.append(self._proposal.merge)
        return True

    def _excused(self, now: float) -> set[str]:
        excused = {peer_id for peer_id in self.faults.by_peer if self.faults.quarantined(now, peer_id)}
        if not self._cut_timer.responsive(now, self.timeouts.grace_s):
            excused.add(self._me)
        return excused | self.rules.revoked.peers

    def _tell_neighbours(self, now: float) -> None:
        training = self.state in ("training", "waiting_for_peers") and self._cut_timer.responsive(
            now, self.timeouts.grace_s
        )
        if now >= self._status_at or training != self._said_training:
            self._status_at, self._said_training = now + self.timeouts.status_s, training
            tip = self.tip
            status = Status(
                tip=TipSummary(id=tip.id, epoch=tip.epoch, round=tip.round, work=tip.work) if tip else None,
                amendments=self.rules.amendments,
                last_amendment=self.rules.last_amendment,
                training=training,
                open=tuple(entry.candidate.id for entry in self.pool.held()[:MAX_OPEN]),
                lease=self.follower.lease(),
            )
            for peer_id in self.neighbours:
                notice = self.faults.notice(now, peer_id)
                self._send(peer_id, status.replace(notice=notice) if notice else status)
        self.wake_at = min(self.wake_at, self._status_at)

    def _meet_head(self, now: float, signed: SignedHead) -> None:
        head = signed.head
        if head.id in self.follower.tree.known or head.amendments > self.rules.amendments:
            return  # the next status brings the amendment, and then this head again
        try:
            self.validator.check_signers(signed)
        except Refusal as refusal:
            self.blame(now, signed.proposer, refusal)
            return
        self.follower.learn(signed)
        if self.tip and head.parent in (self.tip.id, self.tip.parent):
            for candidate in signed.candidates:
                self._meet_candidate(now, candidate)

    def _meet_candidate(self, now: float, signed: SignedCandidate) -> None:
        candidate = signed.candidate
        if candidate.id in self.pool.entries or not self.tip or not within_reach(candidate, self.tip):
            return
        if self.rules.revoked.cover(signed.credential) or self.faults.quarantined(now, candidate.author):
            self.pool.add(now, signed, Stage.REFUSED)
            return
        try:
            self.validator.screen(candidate)
        except Refusal as refusal:
            self._refuse(now, signed, refusal)
            return
        if not (self._disk_failed or self.follower.heads_only) and self.pool.add(now, signed, Stage.FETCHING):
            self._out.append(actions.FetchJob(signed, self.timeouts.patience_s))

    def _refuse(self, now: float, signed: SignedCandidate, refusal: Refusal) -> None:
        self.pool.add(now, signed, Stage.REFUSED)
        self.blame(now, signed.candidate.author, refusal)

    def _ask_for_ancestors(self, peer_id: str, head_id: str, round_: int) -> None:
        if gap := self.follower.tree.gap(head_id):
            just_one = gap == head_id and self.tip is not None and round_ == self.tip.round + 1
            self._send(peer_id, Want(head=gap, depth=1 if just_one else SUFFIX))

    def _send(self, peer_id: str, message: Status | Want) -> None:
        self._out.append(actions.Send(peer_id, message))
