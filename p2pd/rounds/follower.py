"""Getting hold of better heads than the tip.

A node recomputes a head whenever it can. It downloads one when it lacks the parent or a candidate, and
then only a neighbour's tip, since nobody else could serve it. It finishes that one download however far
the run moves on, and then replays the rounds in between, unless that only leaves it further behind.

A *heads-only* node pulls no candidates and downloads every head, which in a large swarm is fewer bytes.
"""

import math

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.holds import Holds
from p2pd.core.records import Head, SignedHead
from p2pd.rounds.actions import DownloadJob, JobResult, Outcome, RecomputeJob
from p2pd.rounds.branches import Branches
from p2pd.rounds.neighbours import Neighbours
from p2pd.rounds.pool import Pool
from p2pd.rounds.timeouts import Timeouts
from p2pd.rounds.tree import MAX_REPLAY, HeadEntry, Tree
from p2pd.rounds.validity import Validator

SHORT_REPLAY = 3  # past this many rounds, one download is cheaper
MAX_RECOMPUTES = 3
HEADS_ONLY_WINDOWS = 2  # if no head has come by then, others may be waiting for this node to relay


class Follower:
    """Owns the tip, the heads that beat it, the jobs that get those, and a hold on what they start from."""

    def __init__(
        self, validator: Validator, timeouts: Timeouts, pool: Pool, neighbours: Neighbours, holds: Holds
    ) -> None:
        self.tree = Tree(validator)
        self.branches = Branches(validator, timeouts, self.tree, pool, holds)
        self.tip: Head | None = None
        self.jobs: dict[str, RecomputeJob | DownloadJob] = {}
        self.better: list[HeadEntry] = []  # than the tip, best first, as of `judge_heads`
        self.heads_only = False
        self._validator = validator
        self._timeouts = timeouts
        self._pool = pool
        self._neighbours = neighbours
        self._holds = holds
        self._kept: list[ArtifactRef] = []
        self._judged = False
        self._catching_up = False
        self._replay_gap: int | None = None  # how many rounds were left when the download ended

    def learn(self, signed: SignedHead) -> HeadEntry:
        if signed.head.id not in self.tree.known:
            self.reconsider()
        return self.tree.add(signed, [self.tip.id, *self.jobs] if self.tip else self.jobs)

    def forget(self, artifact_ids: frozenset[str]) -> None:
        """The store has lost these. The tip stays, since the daemon mends it."""
        for known in self.tree.known.values():
            if known.head is not self.tip and any(ref.id in artifact_ids for ref in known.head.artifacts):
                known.held = False
        self.branches.forget(artifact_ids)
        self.reconsider()

    def reconsider(self) -> None:
        self._judged = False

    def judge_heads(self) -> list[tuple[str, Refusal]]:
        """Bring `better` up to date. Returns the proposers newly found at fault, and why."""
        if self._judged:
            return []
        self._judged, rules = True, self._validator.rules
        self.better = [known for known in self.tree.known.values() if rules.prefers(known.head, self.tip)]
        self.better.sort(key=lambda known: rules.merit(known.head), reverse=True)
        culprits = [self.tree.judge(known.head.id) for known in self.better]
        self._move_hold()
        return [(each.signed.proposer, each.refusal) for each in culprits if each and each.refusal]

    def choose_heads_only(self, now: float, only_follows: bool, adopted_at: float) -> None:
        """Judged by the tip, since the next head is likely to have as many candidates."""
        self.heads_only = False
        if not only_follows or now >= adopted_at + HEADS_ONLY_WINDOWS * self._timeouts.round_s:
            return
        if self.tip and (known := self.tree.known.get(self.tip.id)) and known.smaller_than_candidates:
            # A neighbour that was late for the tip may have no other way to the proposers.
            training = {peer_id for peer_id, status in self._neighbours.fresh(now) if status.training}
            self.heads_only = training <= known.punctual

    def next_jobs(self, now: float) -> list[RecomputeJob | DownloadJob]:
        jobs: list[RecomputeJob | DownloadJob] = []
        covered: set[str] = set()
        # What was downloaded is what the replay will start from, so other work would be wasted.
        downloading = self.downloading() is not None
        if downloading and self.syncing(now):
            return jobs
        for target in self.better:
            if not target.valid or target.refusal or target.head.id in covered:
                continue
            line = self.tree.unheld(target.head.id)
            job: RecomputeJob | DownloadJob | None = None if self.heads_only else self._replay(line)
            if job is None and not downloading:
                job = self._download(now, target)
                downloading = job is not None
            if job is None:
                continue
            covered.update(known.head.id for known in line)
            head_id = job.signed.head.id
            if head_id not in self.jobs and (isinstance(job, DownloadJob) or len(self.jobs) < MAX_RECOMPUTES):
                self.jobs[head_id] = job
                jobs.append(job)
            if self._promising(now, job):
                break
        if not self.jobs:
            self._catching_up = False
        return jobs

    def followed(self, now: float, head_id: str, outcome: Outcome) -> SignedHead:
        job = self.jobs.pop(head_id)
        known = self.learn(job.signed)
        self.reconsider()
        if outcome is JobResult.OK:
            # Without its ancestors' records no child could be judged.
            known.held = known.valid = self.tree.gap(head_id) is None
            if isinstance(job, DownloadJob):
                self._catching_up, self._replay_gap = True, None
                if neighbour := self._neighbours.get(job.donor):
                    neighbour.doubted = False
        elif isinstance(outcome, Refusal):
            known.refusal = outcome.with_traceback(None)
        elif isinstance(job, RecomputeJob):
            known.replayable = False
        else:
            known.retry_at, known.replayable = now + self._timeouts.takeover_s, True
            if neighbour := self._neighbours.get(job.donor):
                neighbour.doubted, neighbour.failed_at = True, now
        return job.signed

    def expects_head(self, now: float) -> bool:
        """Whether a better head is about to be held. One whose bytes may never come stops nobody."""
        return any(self._promising(now, job) for job in self.jobs.values())

    def syncing(self, now: float) -> bool:
        """Whether the node is more than a round behind its neighbours, and on its way to them."""
        if self.tip is None:
            return True
        for head_id, job in self.jobs.items():
            for tip in self._backing(now, head_id).values():
                if isinstance(job, DownloadJob) or tip.round > self.tip.round + 1:
                    return True
        return False

    def is_behind(self, now: float) -> bool:
        prefers = self._validator.rules.prefers
        return any(status.tip and prefers(status.tip, self.tip) for _, status in self._neighbours.fresh(now))

    def outvoted(self, known: HeadEntry, me: str) -> bool:
        """Whether this head shows that most authors trained from one that this node refused."""
        parent = self.tree.known.get(known.head.parent)
        if not (parent and parent.refusal and self.tip):
            return False
        candidates = (each.candidate for each in known.signed.candidates)
        theirs = {each.author for each in candidates if each.start.head == parent.head.id}
        line = self.tree.context(self.tip.id).line
        ours = {part.author for signed in line for part in signed.head.contributions}
        return 2 * len(theirs) > len(theirs | ours | {me})

    def downloading(self) -> str | None:
        """The id of the one head that is being downloaded."""
        return next((id_ for id_, job in self.jobs.items() if isinstance(job, DownloadJob)), None)

    def lease(self) -> int | None:
        """The round from which neighbours should keep everything."""
        rounds = [
            job.signed.head.round
            for job in self.jobs.values()
            if isinstance(job, DownloadJob) or self._catching_up
        ]
        return min(rounds, default=None)

    def _move_hold(self) -> None:
        """Keep the tip, and the held heads that are about to be adopted or that a replay starts from."""
        refs = list(self.tip.artifacts) if self.tip else []
        for known in self.better:
            start = next((step for step in self.tree.line(known.head.id) if step.held), None)
            if start and not known.refusal:
                refs += start.head.artifacts
        self._holds.take(refs)
        self._holds.release(self._kept)
        self._kept = refs

    def _replay(self, line: list[HeadEntry]) -> RecomputeJob | None:
        first = line[-1]
        parent = self.tree.known.get(first.head.parent)
        if parent is None or not parent.held or self._validator.opens_epoch(first.head):
            return None
        most = SHORT_REPLAY
        if self._catching_up:
            self._replay_gap = self._replay_gap or len(line)
            most = min(self._replay_gap + SHORT_REPLAY, MAX_REPLAY)
        if len(line) > most:
            return None
        if not all(known.valid and known.replayable for known in line):
            return None
        return RecomputeJob(first.signed, parent.head, self._timeouts.patience_s)

    def _download(self, now: float, target: HeadEntry) -> DownloadJob | None:
        donors = [id_ for id_, s in self._neighbours.fresh(now) if s.tip and s.tip.id == target.head.id]
        if self.heads_only:  # it checks no merge itself, so somebody besides the proposer must have
            donors = [id_ for id_ in donors if id_ != target.signed.proposer]
        if donors and self._has_trusted_lead(now):  # or heavier heads that never come would crowd that out
            donors = [id_ for id_ in donors if not self._neighbours[id_].doubted]
        if not donors or now < target.retry_at or target.head.id in self.jobs:
            return None
        donor = min(donors, key=lambda peer_id: self._neighbours[peer_id].failed_at)
        return DownloadJob(target.signed, donor, self._timeouts.patience_s)

    def _has_trusted_lead(self, now: float) -> bool:
        """Whether a neighbour that has not failed to deliver holds a sound head that beats the tip."""
        trusted = (status for id_, status in self._neighbours.fresh(now) if not self._neighbours[id_].doubted)
        tips = {status.tip.id for status in trusted if status.tip}
        return any(known.valid and not known.refusal and known.head.id in tips for known in self.better)

    def _promising(self, now: float, job: RecomputeJob | DownloadJob) -> bool:
        signed = job.signed
        backers = self._backing(now, signed.head.id)
        if isinstance(job, DownloadJob):
            return bool(backers)
        has_branches = all(self.branches.has(each.head.id) for each in signed.branches or ())
        known = self.tree.known.get(signed.head.id)
        has_failed = known is not None and known.retry_at > -math.inf
        if signed.head.stripes:  # those spread while the head was being made
            has_inputs = not has_failed
        else:
            has_inputs = all(self._pool.has(each.candidate.id) for each in signed.candidates)
        if has_branches and has_inputs:
            return bool(backers) or self._validator.rules.prefers(signed.head, self.tip)
        if has_failed:
            return False  # neither its candidates nor its bytes could be had before
        return bool(backers.keys() - {signed.proposer})  # a proposer may freeze right after announcing

    def _backing(self, now: float, head_id: str) -> dict[str, Head]:
        """The trusted neighbours whose tips beat ours and descend from this head, with those tips."""
        backing = {}
        for peer_id, status in self._neighbours.fresh(now):
            if status.tip is None or self._neighbours[peer_id].doubted:
                continue
            if self._validator.rules.prefers(status.tip, self.tip):
                line = self.tree.unheld(status.tip.id)
                if any(known.head.id == head_id for known in line) and not line[0].refusal:
                    backing[peer_id] = line[0].head
        return backing
