"""Invite tokens: one word that lets a machine join a run. Whoever holds one can join, so it is a secret."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import base58
from blake3 import blake3
from pydantic import ValidationError

from p2pd.core.canonical import first_problem, pack, unpack
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.keys import Key, signed_by
from p2pd.core.membership import Credential, Grant, time_text
from p2pd.core.network import MAX_ADDRESSES, Address, parse_address

NEWEST = 2  # a token's format is its run's protocol, so a release that could not take part refuses it
MAX_TOKEN_CHARS = 8192

_CHECKSUM_BYTES = 4
_SHAPE = re.compile(r"p2pd([0-9]{1,4})_(.*)")
# Quotes, a byte order mark and zero-width characters come along when a token is copied from a chat or a file.
_WRAPPING = re.compile(r"[\s'\"`\ufeff\u200b-\u200d\u2018\u2019\u201c\u201d]")


def _checksum(body: bytes, protocol: int) -> bytes:
    return blake3(f"p2pd/{protocol}/token\0".encode() + body).digest(_CHECKSUM_BYTES)


def _damaged(how: str) -> UsageError:
    return UsageError(
        "bad_token", f"The token {how}.", "Copy all of it again, or get one with `p2pd invite`."
    )


@dataclass(frozen=True)
class Token:
    """The owner's signed grant, the key that enrols nodes under it, and peers to dial."""

    owner: str
    grant: Grant
    bootstrap: tuple[str, ...]
    grant_signature: str = field(repr=False)
    invite_seed: bytes = field(repr=False)
    protocol: int = 1

    @classmethod
    def issue(
        cls,
        owner: Key,
        run: str,
        bootstrap: Sequence[str] = (),
        name: str | None = None,
        expires_at: int | None = None,
        protocol: int = 1,
    ) -> Self:
        invite = Key.generate()
        try:
            grant = Grant(run=run, invite=invite.public, name=name, expires_at=expires_at)
        except ValidationError as error:
            raise UsageError("bad_invite", f"Cannot make this invite: {first_problem(error)}.") from None
        addresses = dict.fromkeys(parse_address(address, peer=True) for address in bootstrap)
        # Release 0.1.0 reads tokens of protocol 1, and would call one with a WebSocket address malformed.
        readable = (each for each in addresses if protocol > 1 or not Address.parse(each).web)
        places = tuple(readable)[:MAX_ADDRESSES]
        return cls(owner.public, grant, places, owner.sign(grant.id), invite.seed, protocol)

    @property
    def run(self) -> str:
        return self.grant.run

    def text(self) -> str:
        # Most addresses are the owner's or one hub's, so a peer id is written only where it changes.
        places: list[str | bytes] = []
        peer_id = self.owner
        for address in map(Address.parse, self.bootstrap):
            if address.peer_id and address.peer_id != peer_id:
                peer_id = address.peer_id
                places.append(base58.b58decode(peer_id))
            places.append(str(address.of(None)))
        body = pack(
            [
                bytes.fromhex(self.run),
                base58.b58decode(self.owner),
                self.invite_seed,
                bytes.fromhex(self.grant_signature),
                self.grant.name,
                self.grant.expires_at,
                places,
            ]
        )
        return f"p2pd{self.protocol}_{base58.b58encode(body + _checksum(body, self.protocol)).decode()}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """No error quotes the text: a damaged token is still most of a secret."""
        word = _WRAPPING.sub("", text)
        match = _SHAPE.fullmatch(word)
        if not match or len(word) > MAX_TOKEN_CHARS:
            raise _damaged("is not a p2pd token, which is one long word that starts with p2pd1_ or p2pd2_")
        if not 1 <= (protocol := int(match[1])) <= NEWEST:
            raise UsageError(
                "token_version",
                f"The token has format {protocol}, and this p2pd reads up to format {NEWEST}.",
                "Install the release of p2pd that the owner runs.",
            )
        try:
            data = base58.b58decode(match[2])
        except ValueError:
            raise _damaged("holds characters that no token does") from None
        body = data[:-_CHECKSUM_BYTES]
        if data[-_CHECKSUM_BYTES:] != _checksum(body, protocol):
            raise _damaged("is cut short or mistyped")
        try:
            token = cls._from_body(body, protocol)
        except (ValueError, TypeError, P2pdError):
            raise _damaged("is malformed") from None
        if not signed_by(token.owner, token.grant.id, token.grant_signature):
            raise _damaged("was not signed by its run's owner")
        return token

    @classmethod
    def _from_body(cls, body: bytes, protocol: int) -> Self:
        match unpack(body):
            case (bytes(run), bytes(key), bytes(seed), bytes(signature), name, expires_at, tuple(places)):
                owner = peer_id = base58.b58encode(key).decode()
                bootstrap = []
                for place in places:
                    if isinstance(place, bytes):
                        peer_id = base58.b58encode(place).decode()
                    elif isinstance(place, str):
                        bootstrap.append(parse_address(f"{place}/p2p/{peer_id}", peer=True))
                    else:
                        raise ValueError("not an address")
                grant = Grant(run=run.hex(), invite=Key(seed).public, name=name, expires_at=expires_at)
                return cls(owner, grant, tuple(bootstrap), signature.hex(), seed, protocol)
        raise ValueError("not the fields of a token")

    def enrol(self, peer_id: str) -> Credential:
        """Vouch for a node. Members check the expiry by their own clocks; this check only says so sooner."""
        if self.grant.expires_at is not None and self.grant.expired(time.time()):
            raise UsageError(
                "invite_expired",
                f"The token expired at {time_text(self.grant.expires_at)}.",
                "Ask the owner for a new one, or correct this machine's clock.",
            )
        return Credential.enrol(self.grant, self.grant_signature, Key(self.invite_seed), peer_id)
