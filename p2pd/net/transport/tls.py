"""TLS, which gets a link through web servers and proxies. It is Noise, inside it, that proves a peer."""

import ssl
from functools import cache

import trio

from p2pd.core.errors import UsageError
from p2pd.core.network import NetworkSettings
from p2pd.net.errors import LinkError
from p2pd.net.transport.carriers import BROKEN


@cache
def _client_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def server_context(settings: NetworkSettings) -> ssl.SSLContext | None:
    if not settings.tls_certificate:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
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
