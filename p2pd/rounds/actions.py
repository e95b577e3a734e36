"""What the round machine asks of its driver. Actions take effect in order; jobs run on and report back."""

from enum import Enum
from typing import NamedTuple

from p2pd.core.budget import Budget
from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.membership import Revocations
from p2pd.core.presence import SignedPresence
from p2pd.core.recipe import Recipe
from p2pd.core.records import Candidate, Head, SignedAmendment, SignedCandidate, SignedHead
from p2pd.rounds.agreement import Waits
from p2pd.rounds.messages import Records, Status, Want
from p2pd.rounds.seating import Seating
from p2pd.rounds.stripe_messages import Suspect


class JobResult(Enum):
    """How a job ended, when it was not a `Refusal`."""

    OK = "ok"
    UNAVAILABLE = "unavailable"  # the bytes could not be had, or not be written; nobody is to blame


Outcome = JobResult | Refusal


class Send(NamedTuple):
    peer_id: str
    message: Status | Want | Records


class Announce(NamedTuple):
    records: Records


class Adopt(NamedTuple):
    """Commit the new tip. Nothing after this action may happen before it is durable."""

    signed: SignedHead
    ancestors: tuple[SignedHead, ...]  # verified, and perhaps not yet in the ledger
    displaced: tuple[str, ...]  # earlier tips that hold work which this one lacks


class Amend(NamedTuple):
    """Commit an amendment."""

    signed: SignedAmendment


class KeepDone(NamedTuple):
    """Commit this node's word that it is done, since no peer may have heard it yet."""

    signed: SignedPresence


class LearnerOrders(NamedTuple):
    """Tell the learner: cut if `cuts` has grown, then adopt `tip`."""

    cuts: int
    tip: Head
    paused: bool
    finished: bool
    budget: Budget
    progress: float | None  # the share of it that the tip has spent
    learning_rate: float | None = None  # by the amendments that the tip counts, so all who hold it agree


class Refused(NamedTuple):
    peer_id: str
    refusal: Refusal


class WorkLost(NamedTuple):
    """One of this node's candidates can no longer be merged."""

    candidate: Candidate
    cause: str


class BranchNotJoined(NamedTuple):
    head: Head
    refusal: Refusal


class FetchJob(NamedTuple):
    """Pull a candidate's delta, screen it and record it. Ends in `Fetched`."""

    signed: SignedCandidate
    patience_s: float


class MergeJob(NamedTuple):
    """Merge held candidates into the artifacts of this node's proposal. Ends in `Merged`."""

    recipe: Recipe
    patience_s: float = 0.0  # for its stripes, if it has any


class ForecastJob(NamedTuple):
    """Merge the likely next head beside its proposer, to have a `RecomputeJob`'s answer ready."""

    recipe: Recipe


class RecomputeJob(NamedTuple):
    """Pull a head's candidates, merge them and compare the ids. Ends in `Followed`."""

    signed: SignedHead
    parent: Head
    patience_s: float


class DownloadJob(NamedTuple):
    """Pull a head's artifacts and screen them. Ends in `Followed`."""

    signed: SignedHead
    donor: str
    patience_s: float


class BranchJob(NamedTuple):
    """Pull a branch's artifacts, screen them beside the tip, and record it. Ends in `BranchScreened`."""

    line: tuple[SignedHead, ...]  # its tip and that one's ancestors, newest first
    tip: Head
    donor: str | None
    patience_s: float


class Deliver(NamedTuple):
    """Send records to a member that may be no neighbour."""

    peer_id: str
    records: Records


class ReduceJob(NamedTuple):
    """Have reducers merge the recipe's candidates. Ends in `Reduced`."""

    recipe: Recipe
    seating: Seating
    waits: Waits
    revoked: Revocations


class PrefetchJob(NamedTuple):
    """Pull the stripes of a head that is about to be proposed."""

    stripes: tuple[ArtifactRef, ...]
    patience_s: float


class SuspectJob(NamedTuple):
    """See whether the evidence against a candidate holds. Ends in `SuspectChecked`."""

    suspect: Suspect
    is_first: bool  # this node's own reducers brought it, so it is to tell the others
    patience_s: float


StripeJob = Deliver | ReduceJob | PrefetchJob | SuspectJob
Job = FetchJob | MergeJob | ForecastJob | RecomputeJob | DownloadJob | BranchJob
Action = (
    Send
    | Announce
    | Adopt
    | Amend
    | KeepDone
    | LearnerOrders
    | Refused
    | WorkLost
    | BranchNotJoined
    | Job
    | StripeJob
)
