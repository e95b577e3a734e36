"""What the round machine is told. Signatures are checked before a record comes here."""

from typing import NamedTuple

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.records import SignedAmendment, SignedCandidate, SignedHead
from p2pd.rounds.actions import Outcome, SuspectJob
from p2pd.rounds.agreement import AgreementResult
from p2pd.rounds.messages import Records, Status


class PeerConnected(NamedTuple):
    peer_id: str


class PeerDisconnected(NamedTuple):
    peer_id: str


class StatusHeard(NamedTuple):
    peer_id: str
    status: Status


class RecordsReceived(NamedTuple):
    peer_id: str
    records: Records


class ListedWanted(NamedTuple):
    peer_id: str
    candidate_ids: tuple[str, ...]


class PeerRefused(NamedTuple):
    peer_id: str
    refusal: Refusal


class OwnerAmended(NamedTuple):
    signed: SignedAmendment
    rollback: SignedHead | None  # the head that it names, whose bytes this node holds


class OperatorPaused(NamedTuple):
    paused: bool


class LearnerAttached(NamedTuple):
    attached: bool


class LearnerTimed(NamedTuple):
    step_s: float
    overhead_s: float  # of cutting and adopting, in one round
    work_per_s: float


class LearnerDone(NamedTuple):
    offset: int  # where this node's last candidate ends


class CutAnswered(NamedTuple):
    order: int  # the `cuts` of the orders that the learner answered
    signed: SignedCandidate | None  # in the ledger; None if the learner dropped its work instead


class ArtifactsLost(NamedTuple):
    artifact_ids: frozenset[str]  # pruned or damaged


class Fetched(NamedTuple):
    candidate_id: str
    outcome: Outcome


class Merged(NamedTuple):
    result: tuple[ArtifactRef, ...] | Outcome  # the weights and any momentum, unless the merge failed


class Followed(NamedTuple):
    head_id: str
    outcome: Outcome


class BranchScreened(NamedTuple):
    head_id: str
    outcome: Outcome


class Reduced(NamedTuple):
    verdict: AgreementResult


class SuspectChecked(NamedTuple):
    job: SuspectJob
    outcome: Outcome


class FollowTimed(NamedTuple):
    follow_s: float  # to get one round's candidates over this node's link


class MergeTimed(NamedTuple):
    merge_s: float


PeerEvent = PeerConnected | PeerDisconnected | StatusHeard | RecordsReceived | ListedWanted | PeerRefused
LocalEvent = (
    OwnerAmended | OperatorPaused | LearnerAttached | LearnerTimed | LearnerDone | CutAnswered | ArtifactsLost
)
JobEvent = Fetched | Merged | Followed | BranchScreened | Reduced | SuspectChecked | FollowTimed | MergeTimed
MachineEvent = PeerEvent | LocalEvent | JobEvent
