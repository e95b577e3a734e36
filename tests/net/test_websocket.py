"""Links over WebSocket: straight to a node, and through a real nginx."""

from contextlib import suppress

import pytest
import trio

from p2pd.core.config import NodeSettings
from p2pd.core.config_reader import check_settings
from p2pd.core.errors import Refusal, UsageError
from p2pd.core.invite_tokens import Token
from p2pd.core.network import Address, parse_address
from p2pd.net import link
from p2pd.net.errors import LinkError
from p2pd.net.frames import DialBack, PeerRecord
from p2pd.net.peers import dialback
from p2pd.net.transport import handshake
from p2pd.net.transport.dialling import pipe_to
from tests.net.rogue import Rogue
from tests.net.servers import PASS_WEBSOCKET
from tests.net.support import PATIENCE_S, free_port, until
from tests.net.test_decoders import PEER, RECORD

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("hub.org:80/ws", "/dns/hub.org/tcp/80/ws"),
        ("hub.org/wss", "/dns/hub.org/tcp/443/wss"),
        ("ws://192.0.2.1", "/ip4/192.0.2.1/tcp/80/ws"),
        (" WSS://Hub.org/ ", "/dns/hub.org/tcp/443/wss"),
        ("wss://[2001:db8::1]:8443", "/ip6/2001:db8::1/tcp/8443/wss"),
        ("/dns4/hub.org/tcp/443/tls/ws", "/dns4/hub.org/tcp/443/wss"),
        ("wss://hub.org/a/b", "/dns/hub.org/tcp/443/wss/http-path/a%2Fb"),
        ("wss://hub.org/p2p", "/dns/hub.org/tcp/443/wss/http-path/p2p"),
    ],
)
def test_every_spelling_has_one_multiaddr_which_reads_back(text, meant):
    assert parse_address(text, peer=False) == meant
    address = Address.parse(text.strip().rstrip("/") + PEER)
    assert str(address) == meant + PEER
    assert Address.parse(str(address)) == address
    assert Address.parse(address.place).host_port == address.host_port


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("wss://zoe:Sesame@hub.org", "no user or password"),
        ("http://zoe:Sesame@hub.org", "ws:// or wss://"),
        ("wss://hub.org/a?key=Sesame", "the path may hold"),
        ("wss://hub.org/a%0d%0aX", "the path may hold"),
        ("ws://hub.org:70000", "port"),
        ("/dns/hub.org/tcp/1/ws/ws", "TCP"),
    ],
)
def test_a_bad_address_is_explained_without_its_password(text, words):
    with pytest.raises(UsageError, match=words) as caught:
        parse_address(text, peer=False)
    assert "Sesame" not in str(caught.value)


async def test_what_release_0_1_0_reads_holds_no_websocket_address(run):
    both = [f"/ip4/192.0.2.1/tcp/1{PEER}", f"/dns/hub.org/tcp/443/wss{PEER}"]
    for protocol in (1, 2):
        token = Token.issue(run.owner, run.manifest.id, both, protocol=protocol)
        assert list(Token.parse(token.text()).bootstrap) == both[:protocol]
    with pytest.raises(Refusal, match="plain TCP"):
        PeerRecord.decode(RECORD.model_copy(update={"addresses": ("hub.org/wss",)}).encode())


@slow
@pytest.mark.parametrize("transport", ["fast", "stock"])
@pytest.mark.parametrize("web", ["ws", "wss"])
async def test_one_port_takes_tcp_and_websocket(run, servers, web, transport):
    certificate = str(servers.certificate("127.0.0.1"))
    hub = await run.member().start(listen=(f"127.0.0.1:0/{web}",), tls_certificate=certificate, relay=False)
    node = await run.node().start(hub, listen=(), transport=transport)
    plain = await run.node().start(f"127.0.0.1:{hub.port}/p2p/{hub.id}", listen=())
    await hub.linked(node, plain)
    await node.fetches_from(hub)
    await hub.fetches_from(node)
    assert node.link(hub).address == f"/ip4/127.0.0.1/tcp/{hub.port}/{web}"
    assert [Address.parse(hub.link(each).address).web for each in (node, plain)] == [web, ""]


@slow
async def test_a_websocket_address_is_passed_on_and_remembered(run):
    founder = await run.member().start(relay=False)
    web = await run.node().start(founder, listen=(f"127.0.0.1:{free_port()}/ws",))
    closed = await run.node().start(founder, listen=())
    await closed.linked(web)
    await until(lambda: web.id in closed.network._book.peer_ids())
    await founder.stop()
    await closed.stop()
    await until(lambda: not web.peers)
    await web.linked(await closed.start(listen=()))


@slow
async def test_an_idle_link_keeps_both_connections_busy_through_nginx(run, servers, monkeypatch):
    monkeypatch.setattr(link, "PING_INTERVAL_S", 0.05)
    hub = await run.member().start()
    location = f"location /swarm {{ proxy_pass http://127.0.0.1:{hub.port}; {PASS_WEBSOCKET} }}"
    place = servers.nginx(location, servers.certificate("127.0.0.1"))
    node = await run.node().start(f"wss://{place}/swarm/p2p/{hub.id}", listen=())
    await hub.linked(node)
    await node.fetches_from(hub)
    bulk = node.network._links[hub.id]
    idle_bytes = bulk.bulk_received_bytes
    await until(lambda: bulk.bulk_received_bytes > idle_bytes + 500)
    assert node.link(hub).address.endswith("/wss/http-path/swarm")


@slow
async def test_so_does_a_plain_link_after_a_long_silence(run, monkeypatch):
    monkeypatch.setattr(link, "PING_INTERVAL_S", 0.01)
    monkeypatch.setattr(link, "BULK_IDLE_S", 0.02)
    hub, node = await run.pair()
    await node.fetches_from(hub, 10)
    idle = node.network._links[hub.id]
    idle_bytes = idle.bulk_received_bytes
    await until(lambda: idle.bulk_received_bytes > idle_bytes + 500)


@slow
async def test_each_wrong_server_has_its_own_message(run, servers):
    hub, node = await run.member().start(), await run.member().start()
    site = f"""
        location / {{ return 200 "Welcome"; }}
        location /down {{ proxy_pass http://127.0.0.1:{free_port()}; {PASS_WEBSOCKET} }}
        location /plain {{ proxy_pass http://127.0.0.1:{hub.port}; }}
    """
    plain, secure = servers.nginx(site), servers.nginx(site, servers.certificate("127.0.0.1"))
    misnamed = servers.nginx(site, servers.certificate("other.test"))
    for place, reason, words in [
        (f"wss://{misnamed}", "bad_certificate", "mismatch"),
        (f"wss://{plain}", "no_tls", "does not speak TLS"),
        (f"wss://127.0.0.1:{hub.port}", "no_tls", "does not speak TLS"),
        (f"ws://{secure}", "not_p2pd", "try wss://"),
        (f"wss://{secure}", "not_p2pd", "answered 200 OK, and is no p2pd node"),
        (plain, "not_p2pd", "is a web server"),
        (f"wss://{secure}/down", "node_behind_is_down", "502 Bad Gateway"),
        (f"wss://{secure}/plain", "no_upgrade", "`Upgrade`"),
    ]:
        error = await node.failure_to_dial(f"{place}/p2p/{hub.id}")
        assert (error.reason, words in str(error)) == (reason, True), (place, str(error))
    assert hub.events == []


@slow
async def test_a_certificate_from_an_unknown_authority_is_refused(run, servers, monkeypatch, tmp_path):
    certificate = str(servers.certificate("127.0.0.1"))
    hub = await run.member().start(listen=("127.0.0.1:0/wss",), tls_certificate=certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "none.pem"))
    node = await run.node().start(hub)
    await until(lambda: node.warns("$SSL_CERT_FILE"))


@slow
async def test_tls_without_a_usable_certificate_is_a_usage_error(run, tmp_path):
    with pytest.raises(UsageError, match="needs `tls_certificate`"):
        check_settings({"listen": ["wss://0.0.0.0"]}, NodeSettings, "node.toml")
    (tmp_path / "text.pem").write_text("hello")
    for name, words in (("text.pem", "no certificate"), ("missing.pem", "No such file")):
        with pytest.raises(UsageError, match=words):
            await run.member().start(tls_certificate=str(tmp_path / name))


@slow
async def test_a_stranger_may_send_only_so_much_in_headers_or_in_framing(run, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT_S", 10 * PATIENCE_S)
    hub = await run.member().start(listen=("127.0.0.1:0/ws",))
    address = Address.parse(hub.address)
    with trio.fail_after(PATIENCE_S):
        async with await trio.open_tcp_stream("127.0.0.1", hub.port) as stream:
            with suppress(trio.BrokenResourceError):
                await stream.send_all(b"GET / HTTP/1.1\r\n" + (b"A: " + b"a" * 999 + b"\r\n") * 20)
                assert await stream.receive_some() == b""
        pipe = await pipe_to(address, address)
        with pytest.raises(LinkError):
            with suppress(trio.BrokenResourceError):  # a frame of 1 MiB that never ends
                await pipe.carrier._send(b"\x82\xff" + (1 << 20).to_bytes(8, "big") + bytes(200_000))
            await pipe.read(1000)
    await hub.linked(await run.node().start(hub))


@slow
async def test_a_probe_by_websocket_is_not_taken_for_one_from_this_machine(run):
    hub = await run.member().start(listen=("127.0.0.1:0/ws",))
    rogue = Rogue(run.node(), hub)
    _, stream = await rogue.admission.request(await rogue.connect(), "probe")
    port = free_port()
    (result,) = await dialback.ask(stream, DialBack(addresses=(f"127.0.0.1:{port}",), ports=(port + 1,)))
    assert result.problem.reason == "private_address"
