"""What the round machine asks of its driver. Actions take effect in order; jobs run on and report back."""

from dataclasses import dataclass
from enum import Enum

from p2pd.core.errors import Refusal
from p2pd.core.recipe import Recipe
from p2pd.core.records import Candidate, Head, SignedAmendment, SignedCandidate, SignedHead
from p2pd.rounds.messages import Records, Status, Want


class JobResult(Enum):
    """How a job ended, when it was not a `Refusal`."""

    OK = "ok"
    UNAVAILABLE = "unavailable"  # the bytes could not be had, or not be written; nobody is to blame


Outcome = JobResult | Refusal


@dataclass(frozen=True, slots=True)
class Send:
    peer_id: str
    message: Status | Want


@dataclass(frozen=True, slots=True)
class Announce:
    records: Records


@dataclass(frozen=True, slots=True)
class Adopt:
    """Commit the new tip. Nothing after this action may happen before it is durable."""

    signed: SignedHead
    ancestors: tuple[SignedHead, ...]  # verified, and perhaps not yet in the ledger


@dataclass(frozen=True, slots=True)
class Amend:
    """Commit an amendment."""

    signed: SignedAmendment


@dataclass(frozen=True, slots=True)
class LearnerOrders:
    """Tell the learner: cut if `cuts` has grown, then adopt `tip`."""

    cuts: int
    tip: Head
    paused: bool
    finished: bool
    count: int | None


@dataclass(frozen=True, slots=True)
class Refused:
    peer_id: str
    refusal: Refusal


@dataclass(frozen=True, slots=True)
class WorkLost:
    """One of this node's candidates can no longer be merged."""

    candidate: Candidate


@dataclass(frozen=True, slots=True)
class FetchJob:
    """Pull a candidate's delta, screen it and record it. Ends in `Fetched`."""

    signed: SignedCandidate
    patience_s: float


@dataclass(frozen=True, slots=True)
class MergeJob:
    """Merge held candidates into the artifacts of this node's proposal. Ends in `Merged`."""

    recipe: Recipe


@dataclass(frozen=True, slots=True)
class ForecastJob:
    """Merge the likely next head beside its proposer, to have a `RecomputeJob`'s answer ready."""

    recipe: Recipe


@dataclass(frozen=True, slots=True)
class RecomputeJob:
    """Pull a head's candidates, merge them and compare the ids. Ends in `Followed`."""

    signed: SignedHead
    parent: Head
    patience_s: float


@dataclass(frozen=True, slots=True)
class DownloadJob:
    """Pull a head's artifacts and screen them. Ends in `Followed`."""

    signed: SignedHead
    donor: str
    patience_s: float


Job = FetchJob | MergeJob | ForecastJob | RecomputeJob | DownloadJob
Action = Send | Announce | Adopt | Amend | LearnerOrders | Refused | WorkLost | Job
