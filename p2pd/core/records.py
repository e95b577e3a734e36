"""The signed records that make up a run's history.

An id covers a record's body and no signature. A record's version is its run's protocol.
"""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from p2pd.core.budget import Budget
from p2pd.core.canonical import Addressed, Count, Id, Record, added, digest
from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.extras import DatasetId, Elapsed, ExtrasText, PassWork
from p2pd.core.genesis import Genesis
from p2pd.core.keys import Key, PeerId, Signature, signed_by
from p2pd.core.manifest import Manifest, MinPeers, Version, Window, rounds_beyond_protocol_1
from p2pd.core.membership import Credential

MAX_HEAD_CANDIDATES = 1024
LOTS = 1024  # the parts in which nodes share a dataset out
MAX_PASSES = 1 << 40
MAX_WORK = 1 << 40  # per candidate
MAX_TOTAL = 1 << 62  # of a head's work or round, so that its child's still fit 64 bits

AttachId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]
Work = Annotated[int, Field(gt=0, le=MAX_WORK)]
PeerIds = Annotated[tuple[PeerId, ...], Field(max_length=MAX_HEAD_CANDIDATES)]


class RunRecord(Addressed):
    """A record of one run. `since_2` lists the fields that protocol 1 lacks."""

    since_2: ClassVar[tuple[str, ...]]

    version: Version = 1
    run: Id

    @model_validator(mode="after")
    def _fits_its_version(self) -> Self:
        if self.version == 1:
            for name in self.since_2:
                if getattr(self, name) is not None:
                    raise ValueError(f"version 1 has no `{name}`")
        return self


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
    since_2 = ("clock_s", "pass_work", "extras")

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
    clock_s: Elapsed | None = added()  # how long the run has trained, by its author's clock
    pass_work: PassWork | None = added()  # its author's figure for one pass over all the swarm's data
    extras: ExtrasText | None = added()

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


class Head(RunRecord):
    domain = "head"
    since_2 = ("passed_over", "clock_s", "passes")

    epoch: Count
    round: Count
    parent: Id  # in round 0, the id of the genesis
    amendments: Count  # how many were in force when it was made
    contributions: Annotated[tuple[Contribution, ...], Field(max_length=MAX_HEAD_CANDIDATES)]
    work: Count  # the whole chain's
    weights: ArtifactRef
    momentum: ArtifactRef | None = None
    # Ranked before the proposer, yet silent. The next round does not wait for them.
    passed_over: Annotated[PeerIds, Field(min_length=1)] | None = added()
    clock_s: Elapsed | None = added()  # the whole chain's, like `passes`; None until there is any
    passes: Annotated[float, Field(gt=0)] | None = added()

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
    def artifacts(self) -> tuple[ArtifactRef, ...]:
        return (self.weights, self.momentum) if self.momentum else (self.weights,)


class Amendment(RunRecord, Budget):
    """A numbered change by the owner. It binds the heads that count it, so earlier ones stay valid."""

    domain = "amendment"
    since_2 = ("previous",)

    number: Annotated[int, Field(ge=1, le=1 << 16)]
    after: Id  # the owner's tip at the time
    previous: Id | None = added()  # the amendment before this one
    window: Window | None = None
    min_peers: MinPeers | None = None
    rollback: Id | None = None  # the head that opens the next epoch
    revoke_grant: Id | None = None
    revoke_peer: PeerId | None = None

    @model_validator(mode="after")
    def _fits_protocol_1(self) -> Self:
        if self.version == 1 and (beyond := rounds_beyond_protocol_1(self, self.window)):
            raise ValueError(f"this run has protocol 1, which cannot express `{beyond[0]}`")
        return self


def _check_signature(what: str, public: str, record_id: str, signature: str) -> None:
    if not signed_by(public, record_id, signature):
        raise Refusal("bad_signature", f"The signature on the {what} is wrong.")


def _check_run(what: str, run: str, manifest: Manifest) -> None:
    if run != manifest.id:
        raise Refusal("wrong_run", f"The {what} is from another run.")


def _check_record(record: RunRecord, manifest: Manifest) -> None:
    _check_run(record.domain, record.run, manifest)
    if record.version != manifest.version:
        raise Refusal(
            "wrong_version",
            f"The {record.domain} has version {record.version}, in a run of protocol {manifest.version}.",
        )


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
        _check_record(self.amendment, manifest)
        _check_signature("amendment", manifest.owner, self.amendment.id, self.signature)


class SignedCandidate(Record):
    candidate: Candidate
    credential: Credential
    signature: Signature

    @classmethod
    def sign(cls, candidate: Candidate, key: Key, credential: Credential) -> Self:
        return cls(candidate=candidate, credential=credential, signature=key.sign(candidate.id))

    def verify(self, manifest: Manifest) -> None:
        _check_record(self.candidate, manifest)
        self.credential.check(manifest.id, manifest.owner)
        if self.credential.peer_id != self.candidate.author:
            raise Refusal("not_a_member", "The candidate carries another peer's credential.")
        _check_signature("candidate", self.candidate.author, self.candidate.id, self.signature)


class SignedHead(Record):
    """A head with its candidates' records, which is all that is needed to judge it besides its ancestors."""

    head: Head
    candidates: Annotated[tuple[SignedCandidate, ...], Field(max_length=MAX_HEAD_CANDIDATES)]
    passed_over: PeerIds  # in version 1, where the head has no place for it
    credential: Credential
    signature: Signature

    @model_validator(mode="after")
    def _candidates_are_the_listed_ones(self) -> Self:
        listed = sorted(id_ for part in self.head.contributions for id_ in part.candidates)
        if listed != [signed.candidate.id for signed in self.candidates]:
            raise ValueError("the candidates must be those that the head lists, in id order")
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
        _check_record(self.head, manifest)
        self.credential.check(manifest.id, manifest.owner)
        _check_signature(
            "head", self.proposer, digest("proposal", [self.head.id, self.passed_over]), self.signature
        )
        for signed in self.candidates:
            signed.verify(manifest)
