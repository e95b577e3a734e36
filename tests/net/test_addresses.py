"""Addresses are signed and stored as text, so every release must read them as 0.1.0 did."""

import ipaddress
import itertools
import re
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from multiaddr.protocols import PROTOCOLS

from p2pd.core.canonical import pack
from p2pd.core.errors import Refusal
from p2pd.core.network import Address
from p2pd.net.frames import PeerRecord
from tests.net.test_decoders import PEER, RECORD, spliced

HOSTS = [
    *("192.0.2.1", "0.0.0.0", "192.0.2.01", "192.0.2", "300.0.0.1", "1", "0x7f.0.0.1"),
    *("::", "2001:DB8:0::1", "::ffff:192.0.2.1", "fe80::1%eth0", "[::1]", "[/p]", ""),
    *("Hub.Example.ORG.", "my_pc", "ab--c.org", "xn--a", "http", "tcp", "p2p", "-a", "a..b", "zoë.org"),
    *("\u212a", "a b", "a\n", "a=b", "a" * 63, "a" * 64, ".".join(["a" * 63] * 4)),
]
PORTS = ["0", "1", "080", "65535", "65536", "000001", "", "+1", "1_0", " 1", "\u0661", "tcp"]
TAILS = ["", "/", "//", PEER, f"/{PEER}", f"{PEER}/", PEER[:-1], PEER * 2, f"/ipfs{PEER[4:]}", "/udp", "\n"]
FAMILIES = ["/ip4/", "/ip6/", "/dns/", "/dns4/", "/dns6/", "/dnsaddr/", "//ip4/", "/ip4=", "/IP4/", "ip4/"]


def as_first_released(text):
    """The text that 0.1.0 printed for an address, or None if it refused it."""
    place, marker, peer_id = text.strip().rstrip("/").partition("/p2p/")
    if len(text) > 400 or (marker and not re.fullmatch(r"12D3Koo[1-9A-HJ-NP-Za-km-z]{45}", peer_id)):
        return None
    if match := re.fullmatch(r"/(ip4|ip6|dns|dns4|dns6)/([^/]+)/tcp/([^/]*)", place):
        family, host, port = match.groups()
    elif match := re.fullmatch(r"(?:\[([^\]]+)\]|([^:/\[\]]+))(?::([^:/]*))?", place):
        host, port = match[1] or match[2], "4710" if match[3] is None else match[3]
        family = "ip6" if match[1] else "ip4" if re.fullmatch(r"[0-9.]+", host) else "dns"
    else:
        return None
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535 or "%" in host:
        return None
    if family.startswith("dns"):
        host = host.lower().removesuffix(".")
        labels = [re.fullmatch(r"(?!-)[a-z0-9_-]{1,63}(?<!-)", label) for label in host.split(".")]
        if len(host) > 253 or not all(labels):
            return None
    else:
        try:
            host = ipaddress.IPv4Address(host) if family == "ip4" else ipaddress.IPv6Address(host)
        except ValueError:
            return None
    return f"/{family}/{host}/tcp/{int(port)}{marker}{peer_id}"


def as_now(text):
    try:
        return str(Address.parse(text))
    except ValueError:
        return None


def spellings():
    for host, port, tail in itertools.product(HOSTS, PORTS, TAILS):
        yield from (f"{family}{host}/tcp/{port}{tail}" for family in FAMILIES)
        yield from (f"{host}:{port}{tail}", f"[{host}]:{port}{tail}", f"{host}{tail}")
    for protocol in PROTOCOLS:
        name = protocol.name
        yield from (f"/{name}", f"/{name}/a/tcp/1", f"/dns/{name}/tcp/1", f"/dns/a/{name}/1")


def test_every_spelling_is_read_as_before_and_no_name_is_resolved(monkeypatch):
    monkeypatch.delattr(socket, "getaddrinfo")
    monkeypatch.delattr(socket, "socket")
    assert [text for text in spellings() if as_now(text) != as_first_released(text)] == []


@given(st.data(), st.sampled_from([f"/dns/a.org/tcp/1{PEER}", "/ip6/::1/tcp/80", "[::1]:1", "192.0.2.1:80"]))
def test_so_is_every_typo(data, text):
    typo = spliced(data.draw, text, st.text("/:[].%_-=+ 01af", max_size=3) | st.text(max_size=3))
    assert as_now(typo) == as_first_released(typo)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("/ip4/0.0.0.0/tcp/1", "wildcard"),
        ("/ip4/192.0.2.1/tcp/+1_0", "port"),
        (f"/ip4/192.0.2.1/tcp/{PEER}", "port"),
        ("/ip4=192.0.2.1/tcp/1", "TCP"),
        ("//ip4/192.0.2.1/tcp/1", "TCP"),
        ("/dnsaddr/example.org/tcp/1", "TCP"),
        ("/unix/run/socket", "TCP"),
        ("/dns/zoë.org/tcp/1", "valid name"),
    ],
)
def test_a_peer_record_may_not_hold_all_that_the_library_allows(text, words):
    with pytest.raises(Refusal, match=words):
        PeerRecord.decode(pack(RECORD.model_dump(exclude_none=True) | {"addresses": [text]}))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["--help", "status"])
def test_quick_commands_do_not_load_the_library(command, tmp_path):
    arguments = [sys.executable, "-X", "importtime", "-m", "p2pd", command]
    if command == "status":
        arguments += ["--home", str(tmp_path)]
    imports = subprocess.run(arguments, capture_output=True, text=True, check=False).stderr
    assert "p2pd.cli" in imports
    assert "multiaddr" not in imports
