"""What operators ask the daemon, and what it answers. These answers are also the commands' `--json`."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from p2pd.control.learner_messages import DeviceUse
from p2pd.core.budget import Budget
from p2pd.core.canonical import Count, Record, added
from p2pd.core.events import Event
from p2pd.core.records import SignedAmendment, SignedHead

MAX_HEADS = 256
MAX_EVENTS = 4000

State = Literal[
    "waiting_for_genesis",
    "syncing",
    "waiting_for_peers",
    "training",
    "serving",
    "paused",
    "diverged",
    "finished",
]


class Done(Record):
    pass


class GetStatus(Record):
    op: Literal["status"] = "status"


class DataReport(Record):
    """What the built-in learner has met in its data."""

    passes: int
    shared_with: int  # how many other nodes hold the dataset
    skipped: int
    truncated: int
    empty: int


class LearnerReport(Record):
    state: Literal["none", "starting", "attached", "restarting"]
    pid: int | None  # of a learner that the daemon started
    steps: int
    work: int
    loss: float | None
    work_per_s: float | None
    busy: float | None  # the share of recent time that it trained, and did not wait for p2pd
    restarts: int
    last_error: str | None
    data: DataReport | None = None
    devices: tuple[DeviceUse, ...] = ()
    learning_rate: float | None = None


class WorkReport(Record):
    """This node's own, over the whole run."""

    cut: int
    merged: int
    open: int
    lost: int


class DiskReport(Record):
    used_bytes: int
    budget_bytes: int
    free_bytes: int


class TimingReport(Record):
    window_s: float
    grace_s: float
    takeover_s: float
    until_cut_s: float | None  # 0 once this round's cut is made; None if the node is not training
    window_limit: str = "setting"  # what keeps the window from being shorter
    step_s: float | None = None  # this and the next two are the swarm's, as the tip's candidates report them
    exchange_s: float | None = None
    overhead_s: float | None = None


class TransferReport(Record):
    artifact: str
    kind: str | None
    received_bytes: int
    size_bytes: int
    donors: int


class HoldUpReport(Record):
    """The node that makes the rounds longer for the others."""

    peer_id: str
    name: str | None = None
    cause: str  # "late": they wait for its candidates. "slow_link": the window allows for its downloads.
    share: float  # of a round


class StatusReport(Record):
    version: str
    peer_id: str
    name: str | None
    run: str
    run_name: str | None
    run_number: int | None = None
    addresses: tuple[str, ...]
    state: State
    healthy: bool | None = None
    peers: int
    round: int | None
    head: str | None
    artifact: str | None
    epoch: int | None
    tip_age_s: float | None
    count: int | None
    protocol: int | None = None
    budget: Budget | None = None
    progress: float | None = None
    eta_s: float | None = None
    min_peers: int | None
    learning_rate: float | None = None  # if the owner has changed it
    finishing: bool = False  # the owner has ended the run, whatever its budget
    eval_loss: float | None
    eval_round: int | None = None  # of the head that `eval_loss` is of
    eval_wins: float | None = added()
    best_round: int | None = None
    best_eval_loss: float | None = None
    absent: tuple[str, ...] = ()
    capped_work: int = 0  # of its own merged work; this and the next are since the daemon started
    late_work: int = 0
    waiting_for: tuple[str, ...]
    held_up_by: HoldUpReport | None = None
    timing: TimingReport | None
    learner: LearnerReport
    work: WorkReport
    transfers: tuple[TransferReport, ...]
    disk: DiskReport
    warnings: tuple[str, ...]


class GetPeers(Record):
    op: Literal["peers"] = "peers"


class RefusalReport(Record):
    reason: str
    message: str
    age_s: float


class PeerReport(Record):
    peer_id: str
    name: str | None  # its own word for itself, or else its invite's name
    connected: bool
    address: str | None
    inbound: bool  # the peer dialled this node, so `address` is where it called from
    route: str | None = None  # direct, relayed or proxied
    via: str | None = None  # the relay's peer id, or this node's proxy
    round: int | None
    head: str | None
    holds_tip: bool
    training: bool
    work_share: float  # of the last few heads
    rtt_s: float | None
    sent_bytes: int
    received_bytes: int
    refusals: dict[str, int]
    last_refusal: RefusalReport | None
    quarantined: bool
    # Release 0.1.0 gives none of these.
    state: str | None = None
    other_run: int | None = None  # the number of the run that it was last heard from in, if not this one
    last_seen_s: float | None = None
    work: int = 0  # in the whole run; in protocol 1, in the last few heads
    work_per_s: float | None = None  # this and the rest are as of its latest candidate
    loss: float | None = None
    learning_rate: float | None = None
    devices: tuple[DeviceUse, ...] = ()
    warnings: tuple[str, ...] = ()


class PeersReport(Record):
    peers: tuple[PeerReport, ...]


class GetHeads(Record):
    op: Literal["heads"] = "heads"
    limit: Annotated[int, Field(ge=1, le=MAX_HEADS)] = MAX_HEADS
    before_round: Count | None = None


class CandidateReport(Record):
    id: str
    peer_id: str
    work: int
    loss: float | None
    norm: float
    rounds_late: int
    capped: bool
    name: str | None = None
    work_per_s: float | None = None
    learning_rate: float | None = None


class JoinReport(Record):
    head: str
    round: int
    work: int
    authors: dict[str, int]  # the work of each that came with it


class HeadReport(Record):
    round: int
    epoch: int
    head: str
    parent: str | None
    artifact: str
    work: int
    proposer: str
    candidates: tuple[CandidateReport, ...]
    joined: tuple[JoinReport, ...] = ()
    eval_loss: float | None
    eval_wins: float | None = added()
    adopted_at: float | None
    clock_s: float | None = None
    held: bool
    pinned: bool


class HeadsReport(Record):
    heads: tuple[HeadReport, ...]


def read_heads(ask: Callable[[GetHeads], HeadsReport], limit: int | None) -> list[HeadReport]:
    """The chain's last `limit` heads, oldest first, asked for a page at a time."""
    found: list[HeadReport] = []
    while limit is None or len(found) < limit:
        size = MAX_HEADS if limit is None else min(MAX_HEADS, limit - len(found))
        page = ask(GetHeads(limit=size, before_round=found[0].round if found else None)).heads
        found[:0] = page
        if len(page) < size:
            break
    return found


class GetEvents(Record):
    op: Literal["events"] = "events"
    after: Count = 0
    limit: Annotated[int, Field(ge=1, le=MAX_EVENTS)] = MAX_EVENTS


class EventsReport(Record):
    events: tuple[Event, ...]


class Pause(Record):
    op: Literal["pause"] = "pause"


class Resume(Record):
    op: Literal["resume"] = "resume"


class SubmitAmendment(Record):
    op: Literal["amend"] = "amend"
    amendment: SignedAmendment
    rollback: SignedHead | None = None
