"""Dialling through real HTTP and SOCKS5 proxies, and every way in which that fails."""

import socket
import ssl
from contextlib import suppress
from functools import partial

import pytest
import trio
from structlog.testing import capture_logs

from p2pd.cli.doctor.route_checks import ways_out
from p2pd.core.config import NodeSettings
from p2pd.core.config_reader import check_settings
from p2pd.core.errors import UsageError
from p2pd.core.membership import Revocations
from p2pd.core.network import Address, NetworkSettings
from p2pd.core.proxy import Proxy
from p2pd.net.diagnostics.probe import probe
from p2pd.net.transport.proxy_choice import ProxyChoice
from tests.net.servers import PASSWORD, USER
from tests.net.support import free_port, until
from tests.net.test_peers import Names

slow = pytest.mark.slow


def guarded(servers, scheme):
    if scheme == "http":
        return servers.http_proxy(f"BasicAuth {USER} {PASSWORD}")
    return servers.socks_proxy("-u", USER, "-P", PASSWORD)


async def serve(run, handler, tls=None):
    """A stand-in for a proxy that misbehaves, on loopback."""

    async def contained(stream):
        with suppress(trio.BrokenResourceError):
            await handler(trio.SSLStream(stream, tls, server_side=True) if tls else stream)

    (listener,) = await run.nursery.start(partial(trio.serve_tcp, contained, 0, host="127.0.0.1"))
    return f"127.0.0.1:{listener.socket.getsockname()[1]}"


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("proxy:3128", Proxy("http", "proxy", 3128)),
        (" HTTP://Proxy/ ", Proxy("http", "proxy", 80)),
        ("socks5h://[::1]", Proxy("socks5", "::1", 1080)),
        ("https://zo%C3%AB:a@b%2F:c@proxy", Proxy("https", "proxy", 443, "zoë", "a@b/:c")),
    ],
)
def test_a_proxy_is_read_as_other_programs_read_it(text, meant):
    assert Proxy.parse(text) == meant


@pytest.mark.parametrize(
    "text",
    [
        *("socks4://zoe:Sesame@proxy", "http://zoe:Sesame/x@proxy", "http://zoe:Sesame#@proxy", "zoe:Sesame"),
        *("http://zoe:Sesame@proxy:0", "http://zoe:Sesame@", "http://zoe:[Sesame@proxy", "zoe:Sesame@a..b"),
        *("socks5://zoe:Sesame%C3%AB@proxy", "zoe:Sesame@" + "a" * 64, "zoe:Sesame@" + "a." * 2000),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_proxy_is_refused_without_its_password(text, monkeypatch):
    with pytest.raises(UsageError, match="proxy: ") as caught:
        check_settings({"proxy": text}, NodeSettings, "node.toml")
    monkeypatch.setenv("https_proxy", text)
    passed_over = ProxyChoice.of(NetworkSettings())
    assert (passed_over.proxy, "$https_proxy is not used" in passed_over.problem) == (None, True)
    assert "Sesame" not in str(caught.value) + passed_over.problem


@pytest.mark.parametrize(
    ("settings", "variables", "address", "ways"),
    [
        ({}, {}, "hub.org", [None]),
        ({}, {"HTTPS_PROXY": "a", "ALL_PROXY": "b", "http_proxy": "c"}, "hub.org", ["a", None]),
        ({}, {"all_proxy": "socks5://b", "http_proxy": "c"}, "hub.org", ["b", None]),
        ({}, {"http_proxy": "c"}, "10.0.0.1", [None, "c"]),
        ({}, {"http_proxy": "c"}, "127.0.0.1", [None]),
        ({}, {"http_proxy": "c", "no_proxy": "x, .org"}, "hub.org", [None]),
        ({}, {"http_proxy": "c", "NO_PROXY": "*.org"}, "hub.org", [None]),
        ({}, {"http_proxy": "c", "no_proxy": "*"}, "hub.org", [None]),
        ({}, {"http_proxy": "c", "no_proxy": "ub.org,hub.org:1"}, "hub.org", ["c", None]),
        ({}, {"http_proxy": "c", "no_proxy": "192.0.2.0/24"}, "192.0.2.7", [None]),
        ({}, {"http_proxy": "c", "no_proxy": "2001:db8::1"}, "[2001:db8::1]", [None]),
        ({"proxy": "none"}, {"http_proxy": "c"}, "hub.org", [None]),
        ({"proxy": "d"}, {"http_proxy": "c", "no_proxy": "*"}, "hub.org", ["d"]),
        ({"proxy": "d", "no_proxy": ("hub.org",)}, {}, "a.hub.org", [None]),
        ({"proxy": "socks5://localhost"}, {}, "127.0.0.1", ["localhost"]),
    ],
)
def test_which_way_an_address_is_dialled(monkeypatch, settings, variables, address, ways):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    chosen = ProxyChoice.of(NetworkSettings(**settings)).ways_to(Address.parse(address))
    assert [way and way.host for way in chosen] == ways


@slow
@pytest.mark.parametrize("web", ["", "/wss"], ids=["tcp", "wss"])
@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_a_link_goes_through_a_proxy_that_resolves_the_name(run, servers, scheme, web):
    trio.socket.set_custom_hostname_resolver(Names())  # this node resolves none
    hub = await run.member().start(tls_certificate=str(servers.certificate("localhost")))
    place = guarded(servers, scheme)
    with capture_logs() as lines:
        node = await run.node().start(
            f"localhost:{hub.port}{web}/p2p/{hub.id}",
            listen=(),
            proxy=f"{scheme}://{USER}:{PASSWORD}@{place}",
        )
        await hub.linked(node)
        await node.fetches_from(hub)
    assert (node.link(hub).route, node.link(hub).via) == ("proxied", f"{scheme}://{place}")
    await until(lambda: hub.link(node).route == "proxied")
    assert PASSWORD not in f"{lines}{node.network.neighbours()}{node.network._settings!r}"


@slow
@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_each_failure_of_a_real_proxy_has_its_own_message(run, servers, scheme):
    hub, place = await run.member().start(), guarded(servers, scheme)
    right, nowhere = f"{scheme}://{USER}:{PASSWORD}@", f"127.0.0.1:{free_port()}"
    cases = [
        (f"{scheme}://{place}", hub.address, "proxy_password", "wants a user and password"),
        (f"{scheme}://{USER}:{PASSWORD}x@{place}", hub.address, "proxy_password", "does not accept"),
        (right + place, f"{nowhere}/p2p/{hub.id}", "proxy_no_route", f"cannot reach {nowhere}"),
        (right + nowhere, hub.address, "proxy_unreachable", "connection refused"),
    ]
    if scheme == "http":
        cases.append((servers.http_proxy("ConnectPort 443"), hub.address, "proxy_refused", "only port 443"))
    for proxy, address, reason, words in cases:
        error = await (await run.member().start(proxy=proxy)).failure_to_dial(address)
        assert (error.reason, words in str(error)) == (reason, True), str(error)
        assert PASSWORD not in str(error)


@slow
@pytest.mark.parametrize(
    ("scheme", "answers", "reason"),
    [
        ("http", [b""], "proxy_cut"),
        ("http", [b"HTTP/1.1 200 OK\r\n\r\n"], "proxy_cut"),
        ("http", [b"SSH-2.0-OpenSSH\r\n\r\n"], "not_a_proxy"),
        ("http", [f"HTTP/1.1 403 No, {PASSWORD}\r\n\r\n".encode()], "proxy_refused"),
        ("socks5", [b""], "proxy_cut"),
        ("socks5", [b"HTTP/1.1 400 Bad Request\r\n\r\n"], "not_a_proxy"),
        ("socks5", [b"\x05\x00", b"\x05\x02\x00\x01" + bytes(6)], "proxy_refused"),
        ("socks5", [b"\x05\x00", b"\x05\x00\x00\x03\x01\xff\0\0"], "not_a_proxy"),
    ],
    ids=lambda value: repr(value)[:24],
)
async def test_a_proxy_that_misbehaves(run, scheme, answers, reason):
    async def answer(stream):
        for each in answers:
            await stream.receive_some()
            await stream.send_all(each)

    node = await run.member().start(proxy=f"{scheme}://{USER}:{PASSWORD}@{await serve(run, answer)}")
    error = await node.failure_to_dial(f"127.0.0.1:1/p2p/{run.owner.public}")
    assert (error.reason, PASSWORD in str(error)) == (reason, False), str(error)


@slow
async def test_a_link_that_a_proxy_with_tls_cuts_comes_back_and_the_proxy_is_named(run, servers):
    hub, tunnels = await run.member().start(), []
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(servers.certificate("127.0.0.1"))

    async def tunnel(near):
        async def copy(source, sink):
            with suppress(trio.BrokenResourceError):
                async for data in source:
                    await sink.send_all(data)
            nursery.cancel_scope.cancel()

        await near.receive_some()
        await near.send_all(b"HTTP/1.1 200 OK\r\n")
        await near.send_all(b"Via: a header that comes apart\r\n\r\n")
        async with await trio.open_tcp_stream("127.0.0.1", hub.port) as far, trio.open_nursery() as nursery:
            tunnels.append(far.socket)
            nursery.start_soon(copy, near, far)
            nursery.start_soon(copy, far, near)

    place = await serve(run, tunnel, tls)
    node = await run.node().start(hub, listen=(), proxy=f"https://{place}")
    await node.fetches_from(hub)
    tunnels[0].shutdown(socket.SHUT_RDWR)
    await until(lambda: node.warns(f"probably by the proxy https://{place}"))
    await node.fetches_from(hub)


@slow
async def test_a_proxy_from_the_environment_shuts_no_node_out_and_doctor_says_so(run, servers, monkeypatch):
    hub = await run.member().start()
    monkeypatch.setenv("https_proxy", servers.http_proxy("ConnectPort 443"))
    node = await run.node().start(hub, listen=())
    await hub.linked(node)
    assert node.link(hub).route == "direct"

    settings = NetworkSettings(listen=(), bootstrap=(hub.address,))
    findings = await probe(node.key, node.identity, settings, node.store.ledger, Revocations(), False)
    proxy, ways = ways_out(findings)
    assert "from $https_proxy" in proxy.message
    assert ways.message.startswith("Works: TCP directly. Fails: TCP through the proxy.")
    assert (ways.reason, 'proxy = "none"' in ways.remedy) == ("proxy_refused", True)
