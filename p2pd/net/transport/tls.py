"""TLS, which gets a link through web servers and proxies. It is Noise, inside it, that proves a peer."""

import ssl
from contextlib import suppress
from functools import cache
from typing import Any

import trio

from p2pd.core.errors import UsageError
from p2pd.core.network import NetworkSettings
from p2pd.net.errors import LinkError
from p2pd.net.transport.carriers import BROKEN

_RECORD_BYTES = 16 << 10


class _ManyRecords(ssl.SSLObject):
    """OpenSSL gives one record a read, and each read costs trio a turn of its loop."""

    def read(self, len: int = 1024, buffer: Any = None) -> bytes:
        assert buffer is None
        pieces, room = [super().read(min(len, _RECORD_BYTES))], len - _RECORD_BYTES
        with suppress(ssl.SSLWantReadError):
            while pieces[-1] and room >= _RECORD_BYTES:
                pieces.append(super().read(_RECORD_BYTES))
                room -= _RECORD_BYTES
        return b"".join(pieces)


@cache
def _client_context() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.sslobject_class = _ManyRecords
    return context


def server_context(settings: NetworkSettings) -> ssl.SSLContext | None:
    if not settings.tls_certificate:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sslobject_class = _ManyRecords
    try:
        # Without a password, OpenSSL would ask for one at the terminal.
        context.load_cert_chain(settings.tls_certificate, settings.tls_key, password="")
    except OSError as error:
        files = " and ".join(filter(None, (settings.tls_certificate, settings.tls_key)))
        unfit = "that is no certificate with its own key"
        raise UsageError(
            "bad_certificate",
            f"Cannot serve TLS from {files}: {unfit if isinstance(error, ssl.SSLError) else error.strerror}.",
            "Name PEM files with `tls_certificate` and `tls_key` in node.toml. The key takes no password.",
        ) from None
    return context


async def start_tls(stream: trio.abc.Stream, host: str, place: str) -> trio.abc.Stream:
    """The client's side. Raises `BROKEN` if the other side merely hangs up."""
    secure = trio.SSLStream(stream, _client_context(), server_hostname=host, https_compatible=True)
    try:
        await secure.do_handshake()
    except BROKEN as error:
        cause = error.__cause__
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise LinkError(
                "bad_certificate",
                f"The TLS certificate of {place} is not accepted: {cause.verify_message.rstrip('.')}.",
                "Dial the name that it was issued for, or renew it. To trust a private authority, "
                "name its certificate in $SSL_CERT_FILE.",
            ) from None
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError | ssl.SSLSyscallError):
            raise LinkError(
                "no_tls",
                f"{place} does not speak TLS: {str(cause.reason).lower().replace('_', ' ')}.",
                "Check the port, or write the address without TLS: ws:// for a node, http:// for a proxy.",
            ) from None
        raise
    return secure
