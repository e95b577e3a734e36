"""Who belongs to a run: the owner grants an invite key, and the invite key vouches for a node."""

import time
from typing import Annotated, Literal, Self

from pydantic import Field

from p2pd.core.canonical import Addressed, Id, Name, Record, digest
from p2pd.core.errors import Refusal
from p2pd.core.keys import Key, PeerId, Signature, signed_by

UnixTime = Annotated[int, Field(ge=0, lt=1 << 37)]


def time_text(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(unix_time))


class Grant(Addressed):
    domain = "grant"

    version: Literal[1] = 1
    run: Id
    invite: PeerId
    name: Name | None = None
    expires_at: UnixTime | None = None

    def expired(self, now: float) -> bool:
        return self.expires_at is not None and now >= self.expires_at


class Credential(Record):
    """A node's proof of membership. It travels with everything the node signs, and holds no secret."""

    grant: Grant
    grant_signature: Signature
    peer_id: PeerId
    signature: Signature

    @classmethod
    def enrol(cls, grant: Grant, grant_signature: str, invite: Key, peer_id: str) -> Self:
        signature = invite.sign(digest("credential", [grant.id, peer_id]))
        return cls(grant=grant, grant_signature=grant_signature, peer_id=peer_id, signature=signature)

    def check(self, run: str, owner: str) -> None:
        """Refuse unless the owner's grant leads to this peer. Expiry and revocation are the caller's."""
        if self.grant.run != run:
            raise Refusal("wrong_run", "The credential is for another run.")
        if not signed_by(owner, self.grant.id, self.grant_signature):
            raise Refusal("not_a_member", "The invite was not signed by this run's owner.")
        if not signed_by(
            self.grant.invite, digest("credential", [self.grant.id, self.peer_id]), self.signature
        ):
            raise Refusal("not_a_member", "The peer id was not signed with the invite's key.")
