"""Addresses, and the settings of a node that concern the network."""

import ipaddress
import re
from contextlib import suppress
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

_DEFAULT_LISTEN = f"/ip4/0.0.0.0/tcp/{DEFAULT_PORT}"
_HOST_PORT = re.compile(r"(?:\[(?P<ip6>[^\]]+)\]|(?P<ip4>[0-9.]+)|(?P<dns>[^:/\[\]]+))(?::(?P<port>[^:/]*))?")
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
        if place.startswith("/"):
            family, host, port = _split_multiaddr(place)
        elif match := _HOST_PORT.fullmatch(place):
            family = next(name for name in ("ip6", "ip4", "dns") if match[name])
            host = match[family]
            port = str(DEFAULT_PORT) if match["port"] is None else match["port"]
        else:
            raise ValueError("it is neither host:port nor a multiaddr (an IPv6 host goes in brackets)")
        if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
            raise ValueError("the port is not a number up to 65535")
        return cls(family, _canonical_host(family, host), int(port), peer_id or None)

    def __str__(self) -> str:
        place = f"/{self.family}/{self.host}/tcp/{self.port}"
        return f"{place}/p2p/{self.peer_id}" if self.peer_id else place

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


def _split_multiaddr(text: str) -> tuple[str, str, str]:
    """The family, host and port. `Multiaddr` itself would refuse the host `my_pc`, and allow port `+1_0`."""
    from multiaddr.transforms import string_iter  # slow to load, and most commands read no address

    if text.endswith("/tcp/"):
        raise ValueError("the port is missing")
    with suppress(ValueError, ImportError):  # the library names protocols that it has no codec for
        match [(protocol.name, value) for protocol, _, value in string_iter(text)]:
            case [("ip4" | "ip6" | "dns" | "dns4" | "dns6" as family, str(host)), ("tcp", str(port))]:
                if text == f"/{family}/{host}/tcp/{port}":  # it overlooks spare slashes
                    return family, host, port
    raise ValueError("p2pd speaks TCP over /ip4, /ip6 or /dns only")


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


def _announce(text: str) -> str:
    address = _setting(text, peer=False)
    if not Address.parse(address).is_dialable:
        raise ValueError(
            "peers cannot dial a wildcard host or port 0, so give this machine's outside address"
        )
    return address


def _rate(value: Any) -> Any:
    if isinstance(value, str):
        value = int(scaled(value, _RATES, '"20Mbit/s" or "2.5MB/s"'))
    if isinstance(value, int) and value < MIN_RATE_BYTES:
        raise ValueError('the lowest cap is "256kbit/s"')
    return value


BytesPerSecond = Annotated[int, BeforeValidator(_rate)]
_ListenAddress = Annotated[str, AfterValidator(lambda text: _setting(text, peer=False))]
_PeerAddress = Annotated[str, AfterValidator(lambda text: _setting(text, peer=True))]
DialableAddress = Annotated[str, AfterValidator(_announce)]


class NetworkSettings(Record):
    listen: Annotated[tuple[_ListenAddress, ...], Field(max_length=MAX_ADDRESSES)] = (_DEFAULT_LISTEN,)
    announce: Annotated[tuple[DialableAddress, ...], Field(max_length=MAX_ADDRESSES)] = ()
    bootstrap: Annotated[tuple[_PeerAddress, ...], Field(max_length=64)] = ()
    upload_limit: BytesPerSecond | None = None
    download_limit: BytesPerSecond | None = None
    max_peers: Annotated[int, Field(ge=2, le=1024)] = 128
    transport: Literal["fast", "stock"] = "fast"

    def bootstrap_for(self, own_id: str) -> list[Address]:
        """A fleet may share one node.toml, whose bootstrap list then names this node too."""
        return [address for address in map(Address.parse, self.bootstrap) if address.peer_id != own_id]
