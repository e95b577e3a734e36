"""Who belongs to a run: the owner grants an invite key, and the invite key vouches for a node."""

import time
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field

from p2pd.core.canonical import Addressed, Id, Name, Record, digest
from p2pd.core.errors import Refusal
from p2pd.core.keys import Key, PeerId, Signature, signed_by

MAX_CHAIN = 8
MAX_CHAINS = 4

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


@dataclass(frozen=True)
class Revocations:
    grants: frozenset[str] = frozenset()
    peers: frozenset[str] = frozenset()

    def cover(self, credential: Credential) -> bool:
        return credential.peer_id in self.peers or credential.grant.id in self.grants

    def plus(self, grant: str | None, peer: str | None) -> "Revocations":
        grants = self.grants.union([grant] if grant else [])
        return Revocations(grants, self.peers.union([peer] if peer else []))


class Voucher(Record):
    """A member's word that it admitted a node. It lets that node stay once its invite has expired.

    A date signed by the node itself would not do: whoever holds an expired token could backdate it.
    """

    witness: Credential
    signature: Signature

    @classmethod
    def sign(cls, subject: Credential, key: Key, witness: Credential) -> Self:
        return cls(witness=witness, signature=key.sign(_voucher_id(subject)))


# Each voucher is for the witness of the one before it, since a witness's own invite may have expired too.
Chain = Annotated[tuple[Voucher, ...], Field(min_length=1, max_length=MAX_CHAIN)]
Chains = Annotated[tuple[Chain, ...], Field(max_length=MAX_CHAINS)]


def _voucher_id(subject: Credential) -> str:
    return digest("voucher", [subject.grant.id, subject.peer_id])


def vouches(chain: Chain, subject: Credential, owner: str, revoked: Revocations, now: float) -> bool:
    """Whether the chain leads from the subject to a member whose invite still stands at `now`."""
    for voucher in chain:
        witness = voucher.witness
        try:
            witness.check(subject.grant.run, owner)
        except Refusal:
            return False
        if revoked.cover(witness) or not signed_by(witness.peer_id, _voucher_id(subject), voucher.signature):
            return False
        if not witness.grant.expired(now):
            return True
        subject = witness
    return False
