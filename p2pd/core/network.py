"""Addresses, and the settings of a node that concern the network."""

import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote, unquote

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from p2pd.core.canonical import Name, Record, added
from p2pd.core.errors import UsageError
from p2pd.core.keys import PEER_ID
from p2pd.core.proxy import check_proxy_setting
from p2pd.core.text import printable
from p2pd.core.units import scaled

DEFAULT_PORT = 4710
MAX_ADDRESS_CHARS = 400
MAX_ADDRESSES = 16
MIN_RATE_BYTES = 32_000

_DEFAULT_LISTEN = f"/ip4/0.0.0.0/tcp/{DEFAULT_PORT}"
_HOST_PORT = re.compile(r"(?:\[(?P<ip6>[^\]]+)\]|(?P<ip4>[0-9.]+)|(?P<dns>[^:/\[\]]+))(?::(?P<port>[^:/]*))?")
_WEB_PORTS = {"ws": 80, "wss": 443}
_WEB_PEER = r"(?:/p2p/(?P<peer>[^/]+))?"
_WEB_URL = re.compile(rf"(?P<web>(?i:wss?))://(?P<place>[^/]*)(?:/(?P<path>.*?))??{_WEB_PEER}")
_WEB_SUFFIX = re.compile(
    rf"(?P<place>/[^/]+/[^/]+/tcp/[^/]*|[^/]+)/(?P<web>wss?|tls/ws)(?:/http-path/(?P<path>[^/]+))?{_WEB_PEER}"
)
_WEB_PATH = re.compile(r"[A-Za-z0-9._~/-]{0,100}")
_LABEL = re.compile(r"(?!-)[a-z0-9_-]{1,63}(?<!-)")
_PRIVATE = [
    ipaddress.ip_network(text)
    for text in ("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")
]
_BITS = {"bit": 1, "kbit": 1e3, "mbit": 1e6, "gbit": 1e9}
_RATES = (
    {f"{unit}{per}": bits / 8 for unit, bits in _BITS.items() for per in ("", "/s")}
    | {"kbps": 1e3 / 8, "mbps": 1e6 / 8, "gbps": 1e9 / 8}
    | {"b/s": 1, "kb/s": 1e3, "mb/s": 1e6, "gb/s": 1e9, "kib/s": 1 << 10, "mib/s": 1 << 20, "gib/s": 1 << 30}
)


@dataclass(frozen=True)
class Address:
    """A TCP address, perhaps with WebSocket over it. `str` gives its multiaddr."""

    family: str  # ip4, ip6, dns, dns4 or dns6
    host: str
    port: int
    peer_id: str | None = None
    web: str = ""  # ws or wss. Release 0.1.0 can read neither.
    path: str = ""  # of the WebSocket's URL, without the first slash

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a multiaddr, `host:port` or a WebSocket URL, perhaps with `/p2p/ID`. Raises `ValueError`."""
        if len(text) > MAX_ADDRESS_CHARS:
            raise ValueError("it is too long")
        text = text.strip().rstrip("/")
        match = _WEB_URL.fullmatch(text) or _WEB_SUFFIX.fullmatch(text)
        if match is None:
            return cls._parse_tcp(text, DEFAULT_PORT)
        web, path = match["web"].lower().replace("tls/ws", "wss"), unquote(match["path"] or "").strip("/")
        if "@" in match["place"]:
            raise ValueError("an address is passed to every member, so it takes no user or password")
        if not _WEB_PATH.fullmatch(path):
            raise ValueError("the path may hold up to 100 letters, digits and `._~/-`")
        tail = f"/p2p/{match['peer']}" if match["peer"] else ""
        default_port = _WEB_PORTS[web] if match.re is _WEB_URL or web == "wss" else DEFAULT_PORT
        address = replace(cls._parse_tcp(match["place"] + tail, default_port), web=web, path=path)
        if len(str(address.of("1" * 52))) > MAX_ADDRESS_CHARS:  # as a multiaddr, which is how it is stored
            raise ValueError("it is too long")
        return address

    @classmethod
    def _parse_tcp(cls, text: str, default_port: int) -> Self:
        place, marker, peer_id = text.partition("/p2p/")
        if marker and not PEER_ID.fullmatch(peer_id):
            raise ValueError("what follows /p2p/ is not a whole peer id")
        if place.startswith("/"):
            family, host, port = _split_multiaddr(place)
        elif match := _HOST_PORT.fullmatch(place):
            family = next(name for name in ("ip6", "ip4", "dns") if match[name])
            host = match[family]
            port = str(default_port) if match["port"] is None else match["port"]
        elif place.lower().startswith(("http://", "https://")):
            raise ValueError("a node behind a web server is dialled with ws:// or wss://")
        else:
            raise ValueError("it is neither host:port nor a multiaddr (an IPv6 host goes in brackets)")
        if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
            raise ValueError("the port is not a number up to 65535")
        return cls(family, _canonical_host(family, host), int(port), peer_id or None)

    def __str__(self) -> str:
        place = f"/{self.family}/{self.host}/tcp/{self.port}"
        if self.web:
            place += f"/{self.web}"
        if self.path:
            place += f"/http-path/{quote(self.path, safe='')}"
        return f"{place}/p2p/{self.peer_id}" if self.peer_id else place

    def of(self, peer_id: str | None) -> Self:
        return replace(self, peer_id=peer_id)

    @property
    def host_port(self) -> str:
        return f"[{self.host}]:{self.port}" if self.family == "ip6" else f"{self.host}:{self.port}"

    @property
    def place(self) -> str:
        """As people write it, without the peer id."""
        return f"{self.web}://{self.host_port}/{self.path}".rstrip("/") if self.web else self.host_port

    @property
    def is_name(self) -> bool:
        return self.family.startswith("dns")

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" if self.is_name else ipaddress.ip_address(self.host).is_loopback

    @property
    def is_private(self) -> bool:
        return not self.is_name and any(ipaddress.ip_address(self.host) in each for each in _PRIVATE)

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
    raise ValueError("p2pd speaks TCP over /ip4, /ip6 or /dns, and /ws or /wss over that")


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
        # A token or a proxy's password, pasted in the wrong place, must not end up in a log.
        harmless = text.rpartition("@")[2].partition("?")[0]
        shown = "a token" if looks_like_token(text) else f"`{printable(harmless, 120)}`"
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


def _tcp(text: str) -> str:
    if Address.parse(text).web:
        raise ValueError("only a plain TCP address may stand here")
    return text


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
TcpAddress = Annotated[DialableAddress, AfterValidator(_tcp)]  # for all that release 0.1.0 reads
_File = Annotated[str, Field(min_length=1, max_length=1024)]


class NetworkSettings(Record):
    listen: Annotated[tuple[_ListenAddress, ...], Field(max_length=MAX_ADDRESSES)] = (_DEFAULT_LISTEN,)
    announce: Annotated[tuple[DialableAddress, ...], Field(max_length=MAX_ADDRESSES)] = ()
    bootstrap: Annotated[tuple[_PeerAddress, ...], Field(max_length=64)] = ()
    upload_limit: BytesPerSecond | None = None
    download_limit: BytesPerSecond | None = None
    max_peers: Annotated[int, Field(ge=2, le=1024)] = 128
    transport: Literal["fast", "stock"] = "fast"
    proxy: Annotated[str, AfterValidator(check_proxy_setting)] | None = Field(
        default=None, exclude_if=lambda value: value is None, repr=False
    )
    no_proxy: Annotated[tuple[Name, ...], Field(max_length=256)] | None = added()
    relay: bool | None = added()  # unless false, it carries links between its neighbours
    tls_certificate: _File | None = added()
    tls_key: _File | None = added()

    @model_validator(mode="after")
    def _tls_has_a_certificate(self) -> Self:
        # Not `Address.parse`, which would make every command load multiaddr for the default.
        secure = any(re.search(r"/tcp/[0-9]+/wss", each) for each in self.listen)
        if (secure or self.tls_key) and not self.tls_certificate:
            raise ValueError(
                "to serve TLS itself a node needs `tls_certificate` in node.toml. Behind a reverse proxy, "
                "leave `listen` plain and put the wss:// address in `announce`"
            )
        return self

    def bootstrap_for(self, own_id: str) -> list[Address]:
        """A fleet may share one node.toml, whose bootstrap list then names this node too."""
        return [address for address in map(Address.parse, self.bootstrap) if address.peer_id != own_id]
