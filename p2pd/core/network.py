"""Addresses, and the settings of a node that concern the network."""

import ipaddress
import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from p2pd.core.canonical import Record
from p2pd.core.errors import UsageError
from p2pd.core.keys import PEER_ID
from p2pd.core.text import printable
from p2pd.core.units import scaled

DEFAULT_PORT = 4710
MAX_ADDRESS_CHARS = 400
MAX_ADDRESSES = 16
MIN_RATE_BYTES = 32_000

_MULTIADDR = re.compile(r"/(ip4|ip6|dns|dns4|dns6)/([^/]+)/tcp/([^/]*)")
_HOST_PORT = re.compile(r"(?:\[([^\]]+)\]|([^:/\[\]]+))(?::([^:/]*))?")
_LABEL = re.compile(r"(?!-)[a-z0-9_-]{1,63}(?<!-)")
_BITS = {"bit": 1, "kbit": 1e3, "mbit": 1e6, "gbit": 1e9}
_RATES = (
    {f"{unit}{per}": bits / 8 for unit, bits in _BITS.items() for per in ("", "/s")}
    | {"kbps": 1e3 / 8, "mbps": 1e6 / 8, "gbps": 1e9 / 8}
    | {"b/s": 1, "kb/s": 1e3, "mb/s": 1e6, "gb/s": 1e9, "kib/s": 1 << 10, "mib/s": 1 << 20, "gib/s": 1 << 30}
)


@dataclass(frozen=True)
class Address:
    """A TCP address. `str` gives its multiaddr."""

    family: str  # ip4, ip6, dns, dns4 or dns6
    host: str
    port: int
    peer_id: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a multiaddr or `host:port`, either with an optional `/p2p/ID`. Raises `ValueError`."""
        if len(text) > MAX_ADDRESS_CHARS:
            raise ValueError("it is too long")
        place, marker, peer_id = text.strip().rstrip("/").partition("/p2p/")
        if marker and not PEER_ID.fullmatch(peer_id):
            raise ValueError("what follows /p2p/ is not a whole peer id")
        if match := _MULTIADDR.fullmatch(place):
            family, host, port = match.groups()
        elif match := _HOST_PORT.fullmatch(place):
            host, port = match[1] or match[2], str(DEFAULT_PORT) if match[3] is None else match[3]
            family = "ip6" if match[1] else "ip4" if re.fullmatch(r"[0-9.]+", host) else "dns"
        elif place.startswith("/"):
            raise ValueError("p2pd speaks TCP over /ip4, /ip6 or /dns only")
        else:
            raise ValueError("it is neither host:port nor a multiaddr (an IPv6 host goes in brackets)")
        if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
            raise ValueError("the port is not a number up to 65535")
        return cls(family, _canonical_host(family, host), int(port), peer_id or None)

    def __str__(self) -> str:
        return f"/{self.family}/{self.host}/tcp/{self.port}" + (
            f"/p2p/{self.peer_id}" if self.peer_id else ""
        )

    def of(self, peer_id: str | None) -> Self:
        return replace(self, peer_id=peer_id)

    @property
    def host_port(self) -> str:
        return f"[{self.host}]:{self.port}" if self.family == "ip6" else f"{self.host}:{self.port}"

    @property
    def is_name(self) -> bool:
        return self.family.startswith("dns")

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" if self.is_name else ipaddress.ip_address(self.host).is_loopback

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    @property
    def is_dialable(self) -> bool:
        return self.port != 0 and not self.is_wildcard


def _canonical_host(family: str, host: str) -> str:
    if family.startswith("dns"):
        name = host.lower().removesuffix(".")
        if len(name) > 253 or not all(_LABEL.fullmatch(label) for label in name.split(".")):
            raise ValueError("the host is not a valid name")
        return name
    if "%" in host:
        raise ValueError("an address with a zone means nothing to other machines")
    try:
        return str(ipaddress.IPv4Address(host) if family == "ip4" else ipaddress.IPv6Address(host))
    except ValueError:
        raise ValueError(f"the host is not an IPv{family[-1]} address") from None


def looks_like_token(text: str) -> bool:
    return re.search(r"p2pd[0-9]+_[0-9A-Za-z]{20}", text) is not None


def parse_address(text: str, *, peer: bool) -> str:
    """The canonical multiaddr. With `peer` it must name one, and without, a peer id is dropped."""
    try:
        address = Address.parse(text)
        if peer and address.peer_id is None:
            raise ValueError("it lacks the /p2p/ID that `p2pd status` shows on that node")
        if peer and not address.is_dialable:
            raise ValueError("nobody can dial a wildcard host or port 0")
    except ValueError as error:
        tail = "/p2p/ID" if peer else ""
        # A token pasted in the wrong place must not end up in a log.
        shown = "a token" if looks_like_token(text) else f"`{printable(text, 120)}`"
        raise UsageError(
            "bad_address",
            f"Cannot use {shown} as an address: {error}.",
            f"Write it like example.org:{DEFAULT_PORT}{tail} or /ip4/192.0.2.1/tcp/{DEFAULT_PORT}{tail}.",
        ) from None
    return str(address if peer else address.of(None))


def _setting(text: str, peer: bool) -> str:
    try:
        return parse_address(text, peer=peer)
    except UsageError as error:
        raise ValueError(str(error).removesuffix(".")) from None


def _listen(text: str) -> str:
    return _setting(text, peer=False)


def _announce(text: str) -> str:
    address = _setting(text, peer=False)
    if not Address.parse(address).is_dialable:
        raise ValueError(
            "peers cannot dial a wildcard host or port 0, so give this machine's outside address"
        )
    return address


def _bootstrap(text: str) -> str:
    return _setting(text, peer=True)


def _rate(value: Any) -> Any:
    if isinstance(value, str):
        value = int(scaled(value, _RATES, '"20Mbit/s" or "2.5MB/s"'))
    if isinstance(value, int) and value < MIN_RATE_BYTES:
        raise ValueError('the lowest cap is "256kbit/s"')
    return value


BytesPerSecond = Annotated[int, BeforeValidator(_rate)]
DialableAddress = Annotated[str, AfterValidator(_announce)]


class NetworkSettings(Record):
    listen: Annotated[
        tuple[Annotated[str, AfterValidator(_listen)], ...], Field(max_length=MAX_ADDRESSES)
    ] = (f"/ip4/0.0.0.0/tcp/{DEFAULT_PORT}",)
    announce: Annotated[tuple[DialableAddress, ...], Field(max_length=MAX_ADDRESSES)] = ()
    bootstrap: Annotated[tuple[Annotated[str, AfterValidator(_bootstrap)], ...], Field(max_length=64)] = ()
    upload_limit: BytesPerSecond | None = None
    download_limit: BytesPerSecond | None = None
    max_peers: Annotated[int, Field(ge=2, le=1024)] = 128
    transport: Literal["fast", "stock"] = "fast"
