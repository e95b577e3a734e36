"""What the round machine has decided since it was last polled."""

import math

from p2pd.core.errors import Refusal
from p2pd.core.records import Candidate, SignedCandidate
from p2pd.rounds import actions
from p2pd.rounds.actions import Action
from p2pd.rounds.faults import Faults
from p2pd.rounds.messages import Records, Status, Want
from p2pd.rounds.pool import Pool, Stage
from p2pd.rounds.setbacks import OwnWork
from p2pd.rounds.timeouts import Timeouts


class Decisions:
    """Owns the actions that wait for the driver. No fault or loss is booked without one that reports it."""

    def __init__(self, me: str, pool: Pool, timeouts: Timeouts) -> None:
        self.wake_at = -math.inf  # when the machine must be polled again
        self.faults = Faults()
        self.own_work = OwnWork(me)
        self._me = me
        self._pool = pool
        self._timeouts = timeouts
        self._actions: list[Action] = []

    def put(self, *more: Action) -> None:
        self._actions += more

    def wake_by(self, at: float) -> None:
        self.wake_at = min(self.wake_at, at)

    def take(self) -> list[Action]:
        taken, self._actions = self._actions, []
        return taken

    def send(self, peer_id: str, message: Status | Want | Records) -> None:
        self.put(actions.Send(peer_id, message))

    def fetch_from(self, author: str) -> None:
        for signed in self._pool.start_fetches(author):
            self.put(actions.FetchJob(signed, self._timeouts.patience_s))

    def blame(self, now: float, peer_id: str, refusal: Refusal) -> None:
        self.faults.note(now, peer_id, refusal, self._timeouts.memory_s)
        self.put(actions.Refused(peer_id, refusal))

    def refuse(self, now: float, signed: SignedCandidate, refusal: Refusal) -> None:
        self._pool.add(now, signed, Stage.REFUSED)
        self.blame(now, signed.candidate.author, refusal)
        if signed.candidate.author == self._me:
            self.lose(signed.candidate, refusal.reason)

    def lose(self, candidate: Candidate, cause: str) -> None:
        self.own_work.note_loss(cause)
        self.put(actions.WorkLost(candidate, cause))
