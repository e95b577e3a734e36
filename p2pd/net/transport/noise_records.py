"""Noise transport messages, under the keys that libp2p's handshake agreed."""

import struct
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from p2pd.net.errors import LinkError
from p2pd.net.transport.connection import MAX_PLAIN_BYTES
from p2pd.net.transport.sockets import Pipe

_NONCE = struct.Struct("<4xQ")


class _Direction:
    def __init__(self, state: Any) -> None:
        self.cipher = ChaCha20Poly1305(state.k)
        self._count: int = state.n
        state.k = None  # whoever else used this key would repeat our nonces

    def next_nonce(self) -> bytes:
        self._count += 1
        return _NONCE.pack(self._count - 1)


class NoiseRecords:
    def __init__(self, pipe: Pipe, session: Any) -> None:
        """Takes over from libp2p's session, which must not have been read from."""
        noise = session.conn.noise_state.noise_protocol
        self._pipe = pipe
        self._out = _Direction(noise.cipher_state_encrypt)
        self._in = _Direction(noise.cipher_state_decrypt)
        self._plain = memoryview(b"")

    def put(self, data: bytes) -> None:
        """One record. It never waits, so records leave whole and in the order of their nonces."""
        assert len(data) <= MAX_PLAIN_BYTES
        sealed = self._out.cipher.encrypt(self._out.next_nonce(), data, None)
        self._pipe.put(len(sealed).to_bytes(2, "big"), sealed)

    async def write(self, data: bytes) -> None:
        self.put(data)

    async def read_up_to(self, limit_bytes: int) -> memoryview:
        while not self._plain:
            sealed = await self._pipe.view(int.from_bytes(await self._pipe.view(2), "big"))
            try:
                self._plain = memoryview(self._in.cipher.decrypt(self._in.next_nonce(), sealed, None))
            except InvalidTag:
                raise self._pipe.fail(LinkError("garbled", "The peer's bytes did not decrypt.")) from None
        piece, self._plain = self._plain[:limit_bytes], self._plain[limit_bytes:]
        return piece

    async def read(self, n: int) -> bytes:
        data = b""
        while len(data) < n:
            data += await self.read_up_to(n - len(data))
        return data
