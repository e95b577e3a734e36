"""Ed25519 keys, and the libp2p peer ids that spell out their public half."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Self

import base58
from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey
from pydantic import StringConstraints

from p2pd.core.errors import UsageError
from p2pd.core.files import write_atomically

PEER_ID = re.compile(r"12D3Koo[1-9A-HJ-NP-Za-km-z]{45}")
PeerId = Annotated[str, StringConstraints(pattern=f"^{PEER_ID.pattern}$")]
Signature = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{128}$")]

# An identity multihash around libp2p's protobuf wrapper for an Ed25519 public key.
_PEER_ID_PREFIX = bytes.fromhex("002408011220")
_KEY_FILE_PREFIX = "p2pd-key-1:"


class Key:
    """A private key. Its public half is always written as a peer id, for owners and invites too."""

    def __init__(self, seed: bytes) -> None:
        self._key = SigningKey(seed)
        self.public = base58.b58encode(_PEER_ID_PREFIX + bytes(self._key.verify_key)).decode()

    @classmethod
    def generate(cls) -> Self:
        return cls(bytes(SigningKey.generate()))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls(bytes.fromhex(path.read_text().strip().removeprefix(_KEY_FILE_PREFIX)))
        except OSError as error:
            raise UsageError(
                "key_unreadable", f"Cannot read the key {path}: {error.strerror}.", "Run as the home's user."
            ) from None
        except ValueError:
            raise UsageError(
                "key_damaged", f"{path} is not a p2pd key.", "Restore it from a backup."
            ) from None

    @property
    def seed(self) -> bytes:
        return bytes(self._key)

    def save(self, path: Path) -> None:
        write_atomically(path, f"{_KEY_FILE_PREFIX}{self.seed.hex()}\n".encode(), mode=0o600)

    def sign(self, record_id: str) -> str:
        return self._key.sign(bytes.fromhex(record_id)).signature.hex()


@lru_cache(maxsize=4096)
def signed_by(public: str, record_id: str, signature: str) -> bool:
    raw = base58.b58decode(public)
    if not raw.startswith(_PEER_ID_PREFIX):
        return False
    try:
        VerifyKey(raw[len(_PEER_ID_PREFIX) :]).verify(bytes.fromhex(record_id), bytes.fromhex(signature))
    except (CryptoError, ValueError):
        return False
    return True
