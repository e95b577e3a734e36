"""Saying which run a message belongs to. Links are the membership's, so neighbours may be in other runs."""

from typing import Annotated, Literal, Self

from pydantic import Field

from p2pd.core.canonical import Record
from p2pd.core.manifest import RunNumber
from p2pd.core.membership import Revocations
from p2pd.core.queued_runs import MAX_NEWS, SignedMemberNews, SignedRunList
from p2pd.net.network import Network

_MARK = b"\xc1"  # no msgpack begins with it


class RunEnvelope(Record):
    version: Literal[1] = 1
    run: RunNumber  # that the sender is in
    payload: bytes | None = None  # a round message
    answers: RunNumber | None = None  # the earlier run that the payload is about
    runs: SignedRunList | None = None
    news: Annotated[tuple[SignedMemberNews, ...], Field(max_length=MAX_NEWS)] | None = None

    @classmethod
    def opened(cls, data: bytes) -> Self:
        return cls.decode(data[1:]) if data.startswith(_MARK) else cls(run=1, payload=data)

    def sealed(self) -> bytes:
        return _MARK + self.encode()


class RunNetwork(Network):
    """The network as one run's parts use it. The first run's messages go bare, as in release 0.1.0."""

    run_number = 1
    revoked = Revocations()

    def set_revoked(self, revoked: Revocations) -> None:
        self.revoked = revoked
        super().set_revoked(revoked)

    def addressed(self, payload: bytes) -> bytes:
        if self.run_number == 1 or not payload:
            return payload
        return RunEnvelope(run=self.run_number, payload=payload).sealed()

    def send(self, peer_id: str, payload: bytes) -> None:
        super().send(peer_id, self.addressed(payload))

    def publish(self, payload: bytes) -> None:
        super().publish(self.addressed(payload))

    def send_envelope(self, peer_id: str, envelope: RunEnvelope) -> None:
        super().send(peer_id, envelope.sealed())
