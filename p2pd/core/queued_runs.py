"""The records by which one membership goes through several runs. protocols/runs.md specifies them."""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from p2pd.core.canonical import Addressed, Count, Id, Name, Record
from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.extras import MAX_NAME_CHARS
from p2pd.core.keys import Key, PeerId, Signature
from p2pd.core.manifest import MAX_RUNS, Manifest, RunNumber
from p2pd.core.membership import Credential, Revocations
from p2pd.core.run_record import check_signature
from p2pd.core.text import printable, short

MAX_CAUSE_CHARS = 400
MAX_NEWS = 256  # members with something to say
_MAX_REVOKED = 1 << 16

Cause = Annotated[str, StringConstraints(min_length=1, max_length=MAX_CAUSE_CHARS)]


class Barred(Record):
    """`Revocations`, in a form that can be signed and stored."""

    grants: Annotated[tuple[Id, ...], Field(max_length=_MAX_REVOKED)] = ()
    peers: Annotated[tuple[PeerId, ...], Field(max_length=_MAX_REVOKED)] = ()

    def plus(self, more: "Revocations | Barred") -> "Barred":
        grants, peers = {*self.grants, *more.grants}, {*self.peers, *more.peers}
        return Barred(grants=tuple(sorted(grants)), peers=tuple(sorted(peers)))

    @property
    def revocations(self) -> Revocations:
        return Revocations(frozenset(self.grants), frozenset(self.peers))


class LastHead(Record):
    """Where a run ended, on the owner's node."""

    id: Id
    round: Count
    work: Count
    weights: ArtifactRef


class ListedRun(Record):
    """One that is over has a `last` head, or else the `failure` that kept it from being founded."""

    manifest: Manifest
    base: Name | None = None  # as its genesis will name it, so that an operator knows what is offered
    last: LastHead | None = None
    failure: Cause | None = None

    @property
    def number(self) -> int:
        return self.manifest.number

    @property
    def label(self) -> str:
        return f"run {self.number} ({self.manifest.settings.name})"


class RunList(Addressed):
    """The owner's word on which runs there are, and which of them is on. A later one replaces it whole."""

    domain = "run list"

    version: Literal[1] = 1
    sequence: Annotated[Count, Field(lt=1 << 62)] = 0
    current: RunNumber = 1
    runs: Annotated[tuple[ListedRun, ...], Field(min_length=1, max_length=MAX_RUNS)]
    revoked: Barred = Barred()

    @model_validator(mode="after")
    def _is_one_membership_in_order(self) -> Self:
        first, numbers = self.runs[0].manifest, [each.number for each in self.runs]
        if numbers != sorted(set(numbers)) or first.sequel or self.current not in numbers:
            raise ValueError("the runs must be in order, from the first, and the current one among them")
        if any(
            (each.manifest.membership, each.manifest.owner) != (first.id, first.owner) for each in self.runs
        ):
            raise ValueError("the runs must have the first one's owner and members")
        return self

    def run(self, number: int) -> ListedRun | None:
        return next((each for each in self.runs if each.number == number), None)

    @property
    def current_run(self) -> ListedRun:
        return next(each for each in self.runs if each.number == self.current)

    @property
    def queued(self) -> tuple[ListedRun, ...]:
        return tuple(each for each in self.runs if each.number > self.current)

    def offer_to(self, number: int) -> ListedRun | None:
        """Where a node in that run goes next. One that is behind passes over the runs that have ended."""
        return self.current_run if self.current > number else next(iter(self.queued), None)

    @property
    def rank(self) -> tuple[int, int, str]:
        """The greatest holds. The run comes first, so that an owner's restored backup cannot reopen one."""
        return self.current, self.sequence, self.id


class SignedRunList(Record):
    runs: RunList
    signature: Signature

    @classmethod
    def sign(cls, runs: RunList, owner: Key) -> Self:
        return cls(runs=runs, signature=owner.sign(runs.id))

    def verify(self, first_run: str, owner: str) -> None:
        if self.runs.runs[0].manifest.id != first_run:
            raise Refusal("wrong_run", "The list of runs is another membership's.")
        check_signature("list of runs", owner, self.runs.id, self.signature)


class MemberNews(Addressed):
    """Why a member takes no part in a run, for its owner to read. With neither field, it does again."""

    domain = "member news"

    version: Literal[1] = 1
    run: Id
    sequence: Annotated[Count, Field(lt=1 << 62)]
    name: Annotated[str, StringConstraints(max_length=MAX_NAME_CHARS)] | None = None
    waits: Literal[True] | None = None  # for its operator to accept the run
    problem: Cause | None = None


class SignedMemberNews(Record):
    news: MemberNews
    credential: Credential
    signature: Signature

    @property
    def peer_id(self) -> str:
        return self.credential.peer_id

    def verify(self, first_run: str, owner: str) -> None:
        self.credential.check(first_run, owner)
        check_signature("member's news", self.peer_id, self.news.id, self.signature)

    @property
    def name(self) -> str | None:
        return self.news.name or self.credential.grant.name

    def sentence(self, number: int) -> str:
        who = f"Node {self.name} ({short(self.peer_id)})" if self.name else f"Node {short(self.peer_id)}"
        if self.news.waits:
            return printable(f"{who} waits for its operator to accept run {number}, with `p2pd next`.")
        return printable(f"{who} cannot start run {number}. {self.news.problem}")


class ModelSources(Record):
    """Where the owner's node finds a queued run's model. Peers never see it."""

    model_source: str | None = None
    checkpoint: str | None = None
    chat_template: str | None = None
