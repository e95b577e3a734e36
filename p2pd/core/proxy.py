"""The address of an outgoing proxy. It may hold a password, so no error and no `str` quotes it."""

import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

NO_PROXY = "none"

_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
_HOST = re.compile(r"(?:[a-z0-9_-]{1,63}\.){0,16}[a-z0-9_-]{1,63}\.?|[0-9a-f]{0,4}:[0-9a-f:]{1,38}")
_MAX_CHARS = 2048
_MAX_SOCKS_BYTES = 255
_HINT = (
    "write it like http://proxy:3128 or socks5://user:password@proxy:1080, "
    "with a password's `/`, `?` and `#` as %2F, %3F and %23"
)


@dataclass(frozen=True)
class Proxy:
    scheme: str  # http, https or socks5
    host: str
    port: int
    user: str | None = field(default=None, repr=False)
    password: str = field(default="", repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a URL, or `host:port` as HTTP. Raises `ValueError`."""
        text = text.strip()
        if len(text) > _MAX_CHARS:
            raise ValueError("it is too long")
        try:
            url = urlsplit(text if "://" in text else f"http://{text}")
            host, port = url.hostname or "", url.port
        except ValueError:  # its text may quote a part of the password
            raise ValueError(_HINT) from None
        if url.scheme not in _DEFAULT_PORTS:
            raise ValueError("p2pd can use http://, https:// and socks5:// proxies")
        if not _HOST.fullmatch(host) or port == 0 or url.path.strip("/") or url.query or url.fragment:
            raise ValueError(_HINT)
        scheme = url.scheme.removesuffix("h")  # names always go to the proxy
        user, password = unquote(url.username or "") or None, unquote(url.password or "")
        if scheme == "socks5" and user:
            fits = all(each.isascii() and 0 < len(each) <= _MAX_SOCKS_BYTES for each in (user, password))
            if not fits:
                raise ValueError("SOCKS5 takes a user and a password of 1 to 255 ASCII characters each")
        return cls(scheme, host, port or _DEFAULT_PORTS[url.scheme], user, password)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"


def check_proxy_setting(text: str) -> str:
    if text.strip().lower() in (NO_PROXY, ""):
        return NO_PROXY
    Proxy.parse(text)
    return text.strip()
