"""Noise transport messages, under the keys that libp2p's handshake agreed."""

import itertools
import struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from libp2p.abc import ISecureConn

from p2pd.net.errors import LinkError
from p2pd.net.libp2p_internals import take_cipher_states
from p2pd.net.transport.connection import MAX_PLAIN_BYTES
from p2pd.net.transport.pipe import Pipe

_NONCE = struct.Struct("<4xQ")


class NoiseRecords:
    """Owns a connection's keys and nonces, taken from a libp2p session that has not been read from."""

    def __init__(self, pipe: Pipe, session: ISecureConn) -> None:
        (send_key, send_nonce), (receive_key, receive_nonce) = take_cipher_states(session)
        self._pipe = pipe
        self._encrypt = ChaCha20Poly1305(send_key).encrypt
        self._decrypt = ChaCha20Poly1305(receive_key).decrypt
        self._send_nonces = map(_NONCE.pack, itertools.count(send_nonce))
        self._receive_nonces = map(_NONCE.pack, itertools.count(receive_nonce))
        self._plain = memoryview(b"")

    def put(self, data: bytes) -> None:
        """One record. It never waits, so records leave whole and in the order of their nonces."""
        assert len(data) <= MAX_PLAIN_BYTES
        sealed = self._encrypt(next(self._send_nonces), data, None)
        self._pipe.put(len(sealed).to_bytes(2, "big"), sealed)

    async def write(self, data: bytes) -> None:
        self.put(data)

    async def read_up_to(self, limit_bytes: int) -> memoryview:
        while not self._plain:
            sealed = await self._pipe.view(int.from_bytes(await self._pipe.view(2), "big"))
            try:
                self._plain = memoryview(self._decrypt(next(self._receive_nonces), sealed, None))
            except InvalidTag:
                raise self._pipe.fail(LinkError("garbled", "The peer's bytes did not decrypt.")) from None
        piece, self._plain = self._plain[:limit_bytes], self._plain[limit_bytes:]
        return piece

    async def read(self, n: int) -> bytes:
        data = b""
        while len(data) < n:
            data += await self.read_up_to(n - len(data))
        return data
