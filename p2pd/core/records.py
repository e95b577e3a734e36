"""The signed records that make up a run's history.

An id covers a record's body and no signature. Who proposed a head stands outside its body, so two
nodes that make the same merge make one head.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from p2pd.core.budget import RoundCount
from p2pd.core.canonical import Addressed, Count, Id, Record, digest
from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.genesis import Genesis
from p2pd.core.keys import Key, PeerId, Signature, signed_by
from p2pd.core.manifest import Manifest, MinPeers, Window
from p2pd.core.membership import Credential

MAX_HEAD_CANDIDATES = 1024
LOTS = 1024  # the parts in which nodes share a dataset out
MAX_PASSES = 1 << 40
MAX_WORK = 1 << 40  # per candidate
MAX_TOTAL = 1 << 62  # of a head's work or round, so that its child's still fit 64 bits

AttachId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]
Work = Annotated[int, Field(gt=0, le=MAX_WORK)]


class Start(Record):
    """The head that a candidate started from. Its parent places it when that head lost a fork."""

    head: Id
    parent: Id
    epoch: Count
    round: Count


class Coverage(Record):
    """How far the nodes that hold one dataset have got through it, as one of them knows."""

    dataset: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]
    passes: Annotated[int, Field(ge=0, le=MAX_PASSES)]
    taken: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]+$", max_length=LOTS // 4)]  # a bit a lot


class Claim(Record):
    """What a learner is told of an author's latest candidate."""

    coverage: Coverage
    work: Work


class Candidate(Addressed):
    domain = "candidate"

    version: Literal[1] = 1
    run: Id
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


class Head(Addressed):
    domain = "head"

    version: Literal[1] = 1
    run: Id
    epoch: Count
    round: Count
    parent: Id  # in round 0, the id of the genesis
    amendments: Count  # how many were in force when it was made
    contributions: Annotated[tuple[Contribution, ...], Field(max_length=MAX_HEAD_CANDIDATES)]
    work: Count  # the whole chain's
    weights: ArtifactRef
    momentum: ArtifactRef | None = None

    @classmethod
    def first(cls, genesis: Genesis) -> Self:
        return cls(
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
    def artifacts(self) -> tuple[ArtifactRef, ...]:
        return (self.weights, self.momentum) if self.momentum else (self.weights,)


class Amendment(Addressed):
    """A numbered change by the owner. It binds the heads that count it, so earlier ones stay valid."""

    domain = "amendment"

    version: Literal[1] = 1
    run: Id
    number: Annotated[int, Field(ge=1, le=1 << 16)]
    after: Id  # the owner's tip at the time
    count: RoundCount | None = None
    window: Window | None = None
    min_peers: MinPeers | None = None
    rollback: Id | None = None  # the head that opens the next epoch
    revoke_grant: Id | None = None
    revoke_peer: PeerId | None = None


def _check_signature(what: str, public: str, record_id: str, signature: str) -> None:
    if not signed_by(public, record_id, signature):
        raise Refusal("bad_signature", f"The signature on the {what} is wrong.")


def _check_run(what: str, run: str, manifest: Manifest) -> None:
    if run != manifest.id:
        raise Refusal("wrong_run", f"The {what} is from another run.")


class SignedGenesis(Record):
    genesis: Genesis
    signature: Signature

    def verify(self, manifest: Manifest) -> None:
        _check_run("genesis", self.genesis.run, manifest)
        _check_signature("genesis", manifest.owner, self.genesis.id, self.signature)


class SignedAmendment(Record):
    amendment: Amendment
    signature: Signature

    def verify(self, manifest: Manifest) -> None:
        _check_run("amendment", self.amendment.run, manifest)
        _check_signature("amendment", manifest.owner, self.amendment.id, self.signature)


class SignedCandidate(Record):
    candidate: Candidate
    credential: Credential
    signature: Signature

    @classmethod
    def sign(cls, candidate: Candidate, key: Key, credential: Credential) -> Self:
        return cls(candidate=candidate, credential=credential, signature=key.sign(candidate.id))

    def verify(self, manifest: Manifest) -> None:
        _check_run("candidate", self.candidate.run, manifest)
        self.credential.check(manifest.id, manifest.owner)
        if self.credential.peer_id != self.candidate.author:
            raise Refusal("not_a_member", "The candidate carries another peer's credential.")
        _check_signature("candidate", self.candidate.author, self.candidate.id, self.signature)


class SignedHead(Record):
    """A head with its candidates' records, which is all that is needed to judge it besides its ancestors."""

    head: Head
    candidates: Annotated[tuple[SignedCandidate, ...], Field(max_length=MAX_HEAD_CANDIDATES)]
    # Ranked before the proposer, yet silent. The next round does not wait for them.
    passed_over: Annotated[tuple[PeerId, ...], Field(max_length=MAX_HEAD_CANDIDATES)]
    credential: Credential
    signature: Signature

    @model_validator(mode="after")
    def _candidates_are_the_listed_ones(self) -> Self:
        listed = sorted(id_ for part in self.head.contributions for id_ in part.candidates)
        if listed != [signed.candidate.id for signed in self.candidates]:
            raise ValueError("the candidates must be those that the head lists, in id order")
        return self

    @classmethod
    def sign(
        cls,
        head: Head,
        key: Key,
        credential: Credential,
        candidates: tuple[SignedCandidate, ...] = (),
        passed_over: tuple[str, ...] = (),
    ) -> Self:
        signature = key.sign(digest("proposal", [head.id, passed_over]))
        return cls(
            head=head,
            candidates=candidates,
            passed_over=passed_over,
            credential=credential,
            signature=signature,
        )

    @property
    def proposer(self) -> str:
        return self.credential.peer_id

    def verify(self, manifest: Manifest) -> None:
        _check_run("head", self.head.run, manifest)
        self.credential.check(manifest.id, manifest.owner)
        _check_signature(
            "head", self.proposer, digest("proposal", [self.head.id, self.passed_over]), self.signature
        )
        for signed in self.candidates:
            signed.verify(manifest)
