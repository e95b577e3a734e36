"""The signed records that make up a run's history.

An id covers a record's body and no signature. A record's version is its run's protocol.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from p2pd.core.budget import Budget
from p2pd.core.canonical import Count, Id, Record, added, digest
from p2pd.core.descriptor import ArtifactRef
from p2pd.core.extras import DatasetId, Elapsed, ExtrasText, PassWork
from p2pd.core.genesis import Genesis
from p2pd.core.keys import Key, PeerId, Signature
from p2pd.core.manifest import (
    Manifest,
    MaxWeight,
    MinPeers,
    Patience,
    Version,
    Window,
    rounds_beyond_protocol_1,
)
from p2pd.core.membership import Credential
from p2pd.core.presence import SignedPresence
from p2pd.core.run_record import RunRecord, check_author, check_record, check_run, check_signature
from p2pd.core.stripes import MAX_STRIPES, SignedReduction, Stripes
from p2pd.core.tally import EMPTY_TALLY, Span, Tally

MAX_HEAD_CANDIDATES = 1024
MAX_JOINS = 8  # in one head
MAX_REDUCTIONS = 4 * MAX_STRIPES
LOTS = 1024  # the parts in which nodes share a dataset out
MAX_PASSES = 1 << 40
MAX_WORK = 1 << 40  # per candidate
MAX_TOTAL = 1 << 62  # of a head's work or round, so that its child's still fit 64 bits

AttachId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]
Work = Annotated[int, Field(gt=0, le=MAX_WORK)]
PeerIds = Annotated[tuple[PeerId, ...], Field(max_length=MAX_HEAD_CANDIDATES)]


class Start(Record):
    """The head that a candidate started from. Its parent places it when that head lost a fork."""

    head: Id
    parent: Id
    epoch: Count
    round: Count


class Coverage(Record):
    """How far the nodes that hold one dataset have got through it, as one of them knows."""

    dataset: DatasetId
    passes: Annotated[int, Field(ge=0, le=MAX_PASSES)]
    taken: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]+$", max_length=LOTS // 4)]  # a bit a lot


class Claim(Record):
    """What a learner is told of an author's latest candidate."""

    coverage: Coverage
    work: Work


class Candidate(RunRecord):
    domain = "candidate"
    since_2 = ("offset", "clock_s", "pass_work", "extras")

    author: PeerId
    attach_id: AttachId
    sequence: Count
    start: Start
    work: Work
    loss: float | None = None
    norm: Annotated[float, Field(ge=0, le=1e100)]
    schema_hash: Id
    layout_hash: Id
    delta: ArtifactRef
    last: Literal[True] | None = None  # its author is stopping or pausing, and is not to be waited for
    coverage: Coverage | None = None
    offset: Annotated[Count, Field(lt=MAX_TOTAL)] | None = added()  # the work that its author cut before it
    clock_s: Elapsed | None = added()  # how long the run has trained, by its author's clock
    pass_work: PassWork | None = added()  # its author's figure for one pass over all the swarm's data
    extras: ExtrasText | None = added()

    @model_validator(mode="after")
    def _has_its_offset(self) -> Self:
        if self.version > 1 and self.offset is None:
            raise ValueError("it needs an `offset`")
        return self

    @property
    def span(self) -> Span:
        """Where it lies on its author's line of work."""
        offset = self.offset or 0
        return offset, offset + self.work

    @property
    def slot(self) -> tuple[str, str, int]:
        """What may count only once on a chain, even if the author signs two bodies for it."""
        return self.author, self.attach_id, self.sequence


class Contribution(Record):
    """One learner's consecutive candidates from one start. Their deltas are added up."""

    author: PeerId
    candidates: Annotated[tuple[Id, ...], Field(min_length=1, max_length=MAX_HEAD_CANDIDATES)]
    work: Annotated[Count, Field(gt=0)]  # after the cap
    weight: Annotated[float, Field(gt=0)]  # that work, discounted if it came late
    scale: Annotated[float, Field(ge=0, le=1)]  # below 1 when the norm was capped


class Join(Record):
    """A further parent: the tip of a lighter branch. The head is the mean of both sides, by these weights."""

    head: Id
    work: Annotated[Count, Field(gt=0)]  # that the branch has, and this side lacks
    own_work: Annotated[Count, Field(gt=0)]  # the other way round


class Head(RunRecord):
    domain = "head"
    since_2 = (
        "last_amendment",
        "tally",
        "joins",
        "presences",
        "passed_over",
        "travel",
        "clock_s",
        "passes",
        "stripes",
    )

    epoch: Count
    round: Count
    parent: Id  # in round 0, the id of the genesis
    amendments: Count  # how many were in force when it was made
    contributions: Annotated[tuple[Contribution, ...], Field(max_length=MAX_HEAD_CANDIDATES)]
    work: Count  # the whole chain's
    weights: ArtifactRef
    momentum: ArtifactRef | None = None
    last_amendment: Id | None = added()  # of those
    tally: Tally | None = added()
    joins: Annotated[tuple[Join, ...], Field(min_length=1, max_length=MAX_JOINS)] | None = added()
    presences: Annotated[tuple[Id, ...], Field(min_length=1, max_length=MAX_HEAD_CANDIDATES)] | None = added()
    # Ranked before the proposer, yet silent. The next round does not wait for them.
    passed_over: Annotated[PeerIds, Field(min_length=1)] | None = added()
    # These are the whole chain's, and None until there is any.
    travel: Annotated[float, Field(ge=0)] | None = added()  # the sum of each round's mean norm
    clock_s: Elapsed | None = added()
    passes: Annotated[float, Field(gt=0)] | None = added()
    stripes: Stripes | None = added()  # what the contributions were reduced to, in a striped round

    @classmethod
    def first(cls, genesis: Genesis, protocol: Version = 1) -> Self:
        return cls(
            version=protocol,
            run=genesis.run,
            epoch=0,
            round=0,
            parent=genesis.id,
            amendments=0,
            contributions=(),
            work=0,
            weights=genesis.weights,
        )

    @property
    def start(self) -> Start:
        return Start(head=self.id, parent=self.parent, epoch=self.epoch, round=self.round)

    @property
    def counted(self) -> Tally:
        return self.tally or EMPTY_TALLY

    def has_counted(self, candidate: Candidate) -> bool:
        """Always False in protocol 1, which has no tally."""
        return self.counted.covers(candidate.author, candidate.span)

    def reopened(self, epoch: int, amendments: int) -> Self:
        """The copy that a rollback to this head names."""
        unset = dict.fromkeys(("momentum", "last_amendment", "joins", "presences", "stripes"))
        return self.replace(epoch=epoch, amendments=amendments, **unset)

    @property
    def artifacts(self) -> tuple[ArtifactRef, ...]:
        return (self.weights, self.momentum) if self.momentum else (self.weights,)


class Amendment(RunRecord, Budget):
    """A numbered change by the owner. It binds the heads that count it, so earlier ones stay valid."""

    domain = "amendment"
    since_2 = ("previous", "max_weight", "learning_rate", "patience", "finish")

    number: Annotated[int, Field(ge=1, le=1 << 16)]
    after: Id  # the owner's tip at the time
    previous: Id | None = added()  # the amendment before this one
    window: Window | None = None
    min_peers: MinPeers | None = None
    max_weight: MaxWeight | None = added()
    learning_rate: Annotated[float, Field(gt=0)] | None = added()  # the peak of the learners' schedule
    patience: Patience | None = added()
    finish: Literal["next_head", "tip"] | None = added()  # where the run ends, whatever its budget
    rollback: Id | None = None  # the head that opens the next epoch
    revoke_grant: Id | None = None
    revoke_peer: PeerId | None = None

    @model_validator(mode="after")
    def _fits_protocol_1(self) -> Self:
        if self.version == 1 and (beyond := rounds_beyond_protocol_1(self, self.window)):
            raise ValueError(f"this run has protocol 1, which cannot express `{beyond[0]}`")
        return self


class SignedGenesis(Record):
    genesis: Genesis
    signature: Signature

    def verify(self, manifest: Manifest) -> None:
        check_run("genesis", self.genesis.run, manifest)
        check_signature("genesis", manifest.owner, self.genesis.id, self.signature)


class SignedAmendment(Record):
    amendment: Amendment
    signature: Signature

    def verify(self, manifest: Manifest) -> None:
        check_record(self.amendment, manifest)
        check_signature("amendment", manifest.owner, self.amendment.id, self.signature)


class SignedCandidate(Record):
    candidate: Candidate
    credential: Credential
    signature: Signature

    @classmethod
    def sign(cls, candidate: Candidate, key: Key, credential: Credential) -> Self:
        return cls(candidate=candidate, credential=credential, signature=key.sign(candidate.id))

    def verify(self, manifest: Manifest) -> None:
        check_author(self.candidate, self.candidate.author, self.credential, self.signature, manifest)


class SignedBranch(Record):
    """As much of a joined head's record as shows that a member proposed it."""

    head: Head
    credential: Credential
    signature: Signature

    def verify(self, manifest: Manifest) -> None:
        _check_proposal(self.head, (), self.credential, self.signature, manifest)


def _check_proposal(
    head: Head, passed_over: tuple[str, ...], credential: Credential, signature: str, manifest: Manifest
) -> None:
    check_record(head, manifest)
    credential.check(manifest.membership, manifest.owner)
    check_signature("head", credential.peer_id, digest("proposal", [head.id, passed_over]), signature)


class SignedHead(Record):
    """A head with its candidates' records, which is all that is needed to judge it besides its ancestors."""

    head: Head
    candidates: Annotated[tuple[SignedCandidate, ...], Field(max_length=MAX_HEAD_CANDIDATES)]
    passed_over: PeerIds  # in version 1, where the head has no place for it
    credential: Credential
    signature: Signature
    branches: Annotated[tuple[SignedBranch, ...], Field(min_length=1)] | None = added()
    presences: Annotated[tuple[SignedPresence, ...], Field(min_length=1)] | None = added()
    # Two for each stripe, and any that those two outvoted.
    reductions: Annotated[tuple[SignedReduction, ...], Field(max_length=MAX_REDUCTIONS)] | None = added()

    @model_validator(mode="after")
    def _records_are_the_listed_ones(self) -> Self:
        listed = sorted(id_ for part in self.head.contributions for id_ in part.candidates)
        if listed != [signed.candidate.id for signed in self.candidates]:
            raise ValueError("the candidates must be those that the head lists, in id order")
        if [join.head for join in self.head.joins or ()] != [each.head.id for each in self.branches or ()]:
            raise ValueError("the branches must be those that the head joins, in its order")
        if (self.head.presences or ()) != tuple(each.presence.id for each in self.presences or ()):
            raise ValueError("the presences must be those that the head lists, in its order")
        if (self.reductions is None) != (self.head.stripes is None):
            raise ValueError("reductions come with a head's stripes, and only with those")
        if self.passed_over and self.head.version > 1:
            raise ValueError("`passed_over` belongs inside the head")
        return self

    @classmethod
    def sign(
        cls,
        head: Head,
        key: Key,
        credential: Credential,
        candidates: tuple[SignedCandidate, ...] = (),
        passed_over: tuple[str, ...] = (),
        branches: tuple[SignedBranch, ...] = (),
        presences: tuple[SignedPresence, ...] = (),
        reductions: tuple[SignedReduction, ...] = (),
    ) -> Self:
        signature = key.sign(digest("proposal", [head.id, passed_over]))
        return cls(
            head=head,
            candidates=candidates,
            passed_over=passed_over,
            credential=credential,
            signature=signature,
            branches=branches or None,
            presences=presences or None,
            reductions=reductions or None,
        )

    @property
    def proposer(self) -> str:
        return self.credential.peer_id

    @property
    def as_branch(self) -> SignedBranch:
        return SignedBranch(head=self.head, credential=self.credential, signature=self.signature)

    def verify(self, manifest: Manifest) -> None:
        _check_proposal(self.head, self.passed_over, self.credential, self.signature, manifest)
        for group in (self.candidates, self.branches or (), self.presences or (), self.reductions or ()):
            for signed in group:
                signed.verify(manifest)
