"""What nodes tell each other about rounds. Gossip carries `Records`; neighbours exchange all three."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from p2pd.core.canonical import Count, Id, Name, Record, added
from p2pd.core.extras import Elapsed
from p2pd.core.presence import SignedPresence
from p2pd.core.records import SignedAmendment, SignedCandidate, SignedGenesis, SignedHead
from p2pd.core.stripes import SignedIntent
from p2pd.core.telemetry import WarningKinds
from p2pd.rounds.stripe_messages import StripeMessage, Suspect

MAX_OPEN = 1024
MAX_PAGE = 64
MAX_AMENDMENTS = 256
MAX_BRANCHES = 16


class TipSummary(Record):
    """A head, as much of it as fork choice needs."""

    id: Id
    epoch: Count
    round: Count
    work: Count


class RefusalNotice(Record):
    """Why the sender last refused something from the receiver."""

    reason: Annotated[str, StringConstraints(pattern=r"^[a-z0-9_]{1,40}$")]
    message: Annotated[str, StringConstraints(max_length=400)]


class TrainerStatus(Record):
    follow_s: Elapsed  # to get hold of a round's candidates
    work_per_s: Annotated[float, Field(ge=0, le=1e24)]
    owes_cut: bool  # one is ordered, and its learner is still in that step


class Status(Record):
    """Sent every few seconds and after each adoption, so that lost gossip costs only time."""

    tip: TipSummary | None = None
    amendments: Count  # how many it knows
    last_amendment: Id | None = None  # of the line that holds
    training: bool  # a candidate of the sender's is worth waiting for
    open: Annotated[tuple[Id, ...], Field(max_length=MAX_OPEN)] = ()  # held, and fit for the next head
    lease: Count | None = None  # the sender is catching up from this round: keep what follows
    notice: RefusalNotice | None = None
    # Not in protocol 1.
    trainer: TrainerStatus | None = added()
    arriving: Annotated[tuple[Id, ...], Field(max_length=MAX_OPEN)] | None = added()  # and long in coming
    branches: Annotated[tuple[Id, ...], Field(max_length=MAX_BRANCHES)] | None = added()  # held, to be joined
    presences: Annotated[tuple[SignedPresence, ...], Field(max_length=MAX_OPEN)] | None = added()
    # Only in striped rounds.
    listed: Annotated[tuple[Id, ...], Field(max_length=MAX_OPEN)] | None = added()  # as `open`, but not held
    bandwidth: Count | None = added()  # bytes a second with which it can reduce, though it does not train


class Want(Record):
    genesis: bool = False
    amendments_after: Count | None = None
    head: Id | None = None  # with its ancestors, `depth` heads in all
    depth: Annotated[int, Field(ge=1, le=MAX_PAGE)] = 1
    candidates: Annotated[tuple[Id, ...], Field(max_length=MAX_OPEN)] = ()
    listed: Annotated[tuple[Id, ...], Field(max_length=MAX_OPEN)] | None = added()


class Records(Record):
    genesis: SignedGenesis | None = None
    amendments: Annotated[tuple[SignedAmendment, ...], Field(max_length=MAX_AMENDMENTS)] = ()
    heads: Annotated[tuple[SignedHead, ...], Field(max_length=MAX_PAGE)] = ()
    candidates: Annotated[tuple[SignedCandidate, ...], Field(max_length=MAX_OPEN)] = ()
    presences: Annotated[tuple[SignedPresence, ...], Field(max_length=MAX_OPEN)] | None = added()
    intent: SignedIntent | None = added()
    suspect: Suspect | None = added()


class Message(Record):
    """The payload on the wire."""

    version: Literal[1] = 1
    name: Name | None = None  # the sender's label for itself, beside a status
    status: Status | None = None
    want: Want | None = None
    records: Records | None = None
    history: Annotated[tuple[SignedHead, ...], Field(max_length=MAX_PAGE)] | None = None
    want_history: Id | None = None
    warnings: WarningKinds | None = added()  # the sender's, for people. Not in protocol 1.
    stripes: StripeMessage | None = added()
