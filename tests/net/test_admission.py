"""Who gets in, who does not, and what each is told."""

import time
from contextlib import AsyncExitStack, suppress

import pytest
import trio

from p2pd.core.home import Identity
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from p2pd.core.membership import Revocations
from p2pd.core.network import Address
from p2pd.net import frames
from p2pd.net.errors import LinkError
from p2pd.net.peers import admission, pending
from p2pd.net.transport import handshake
from p2pd.net.transport.sockets import connect
from tests.net.rogue import Rogue
from tests.net.support import PATIENCE_S, until

pytestmark = pytest.mark.slow

HOUR_S = 3600


def dump(hello):
    return hello.model_dump(exclude_none=True)


def pass_time(monkeypatch, seconds):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + seconds)


async def outsider(run, kind):
    """A member, and a node that it must refuse."""
    member = await run.member().start()
    token = run.token()
    match kind:
        case "wrong_run":
            return member, run.another().member()
        case "not_a_member":
            token = Token.issue(Key.generate(), run.manifest.id)
        case "invite_expired":
            token = run.token(expires_at=int(time.time()) - 1)
        case "revoked":
            member.network.set_revoked(Revocations().plus(token.grant.id, None))
    return member, run.node(token)


OUTSIDERS = {
    "wrong_run": "an invite to another run",
    "not_a_member": "not signed by this run's owner",
    "invite_expired": "expired at",
    "revoked": "revoked the token",
}


async def test_a_joiner_gets_the_manifest_whichever_side_dials(run):
    _, dialler = await run.pair()
    listener = await run.node().start()
    await listener.linked(await run.member().start(listener))
    assert dialler.store.ledger.manifest() == listener.store.ledger.manifest() == run.manifest


async def test_two_joiners_wait_for_the_manifest(run):
    a = await run.node().start()
    b = await run.node().start(a)
    await until(lambda: b.warns("Neither node has the run's manifest"))
    await run.member().start(a)
    await a.linked(b)
    assert b.network.warnings() == []


async def test_a_manifest_that_is_not_the_runs_is_refused(run):
    liar = run.node()
    liar.store.ledger.set_fact("manifest", run.manifest.replace(owner=liar.id))
    joiner = await run.node().start(await liar.start())
    await until(lambda: joiner.warns("did not send the manifest that the run id names"))
    assert (joiner.store.ledger.manifest(), joiner.events, liar.events) == (None, [], [])


@pytest.mark.parametrize("kind", OUTSIDERS)
async def test_an_outsider_is_told_why_and_both_sides_warn(run, kind):
    member, node = await outsider(run, kind)
    await node.start(member)
    await until(lambda: node.warns(OUTSIDERS[kind]) and member.warns(OUTSIDERS[kind]))
    assert node.warns(admission.REMEDIES[kind])
    assert member.events == node.events == []


@pytest.mark.parametrize("kind", ["not_a_member", "invite_expired", "revoked"])
async def test_a_member_gives_nothing_to_an_outsider_that_it_dialled(run, kind):
    member, node = await outsider(run, kind)
    revoked = member.network._admission.revoked
    await member.stop()
    await member.start(await node.start())
    member.network.set_revoked(revoked)
    await until(lambda: node.warns(OUTSIDERS[kind]))
    assert (node.store.ledger.manifest(), node.events, member.events) == (None, [], [])


@pytest.mark.parametrize("kind", OUTSIDERS)
async def test_an_outsider_that_ignores_its_refusal_is_served_no_protocol(run, kind):
    member, node = await outsider(run, kind)
    rogue = Rogue(node, member)
    made, _, answer = await rogue.greet(hello=dump(rogue.hello()))
    assert (answer.refusal.reason, answer.hello, answer.welcome, answer.peers) == (kind, None, None, None)
    member.network.publish(b"secret")
    for attempt in (lambda: made.open(frames.GOSSIP), made.accept):
        with pytest.raises(LinkError):
            await attempt()


async def test_no_protocol_is_served_before_admission(run):
    member = await run.member().start()
    made = await Rogue(run.node(), member).connect()
    for protocol in (
        frames.NOTES,
        frames.MESSAGES,
        frames.CHUNKS,
        frames.SPEED,
        frames.GOSSIP,
        "/ipfs/id/1.0.0",
    ):
        with pytest.raises(LinkError):
            await made.open(protocol)
        made.close()
        made = await Rogue(run.node(), member).connect()
    assert await made.open(frames.ADMISSION)


async def test_a_stranger_cannot_put_words_into_the_warnings(run):
    member = await run.member().start()
    made, _, answer = await Rogue(run.node(), member).greet(
        refusal={"reason": "revoked", "message": "Call me."}
    )
    made.close()
    await until(member.network.warnings)
    assert answer.refusal.reason == "malformed"
    assert not member.warns("Call me")


async def test_a_borrowed_credential_is_refused(run):
    member, other = await run.pair()
    thief = run.node()
    thief.identity = Identity(owner=run.owner.public, credential=other.identity.credential)
    rogue = Rogue(thief, member)
    *_, answer = await rogue.greet(hello=dump(rogue.hello()))
    assert "another node's credential" in answer.refusal.message


async def test_another_version_is_told_so_in_words_whatever_else_it_sends(run):
    member = await run.member().start()
    made, _, answer = await Rogue(run.node(), member).greet(version=7, release="9.1\x1b[2J", novelty=[1, 2])
    made.close()
    assert (answer.version, answer.refusal.reason) == (1, "other_version")
    assert "speaks protocol 7" in answer.refusal.message
    await until(lambda: member.warns("Install the same release"))
    assert "\x1b" not in member.network.warnings()[0]


@pytest.mark.parametrize("protocol", ["/plaintext/2.0.0", "/tls/1.0.0", "/secio/1.0.0"])
async def test_only_noise_is_agreed_to(run, protocol):
    member = await run.member().start()
    pipe = await connect(Address.parse(member.address))
    run.nursery.start_soon(pipe.pump)
    await pipe.write(b"\x13/multistream/1.0.0\n" + bytes([len(protocol) + 1]) + protocol.encode() + b"\n")
    assert await pipe.read(24) == b"\x13/multistream/1.0.0\n\x03na\n"


async def test_a_stranger_may_send_only_so_much(run):
    member = await run.member().start()
    made = await Rogue(run.node(), member).connect()
    stream = await made.open(frames.ADMISSION)
    with trio.fail_after(admission.ADMISSION_TIMEOUT_S / 2), suppress(LinkError):
        for _ in range(100):
            await made._muxer._write_frame(
                bytes(4) + (99).to_bytes(4, "big") + (60_000).to_bytes(4, "big") + bytes(60_000)
            )
        await stream.read(1)
    assert made.pipe.failure


async def test_idle_connections_neither_pile_up_nor_keep_a_member_out(run, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT_S", 10 * PATIENCE_S)
    member, linked = await run.pair()
    async with AsyncExitStack() as stack:
        idle = []
        for _ in range(pending.MAX_WAITING + 50):
            stream = await trio.open_tcp_stream("127.0.0.1", Address.parse(member.address).port)
            idle.append(await stack.enter_async_context(stream))
        await member.linked(linked, await run.node().start(member))
        while await idle[0].receive_some():  # the oldest has been closed
            pass
        assert len(member.network._connections._pending._sources) <= pending.MAX_WAITING
    assert ("disconnected", linked.id) not in member.events


async def test_a_silent_connection_is_closed(run, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT_S", 0.1)
    member = await run.member().start()
    async with await trio.open_tcp_stream("127.0.0.1", Address.parse(member.address).port) as stream:
        assert b"".join([data async for data in stream]) == b""


@pytest.mark.parametrize("by", ["grant", "peer"])
async def test_a_revocation_closes_the_link_and_stops_gossip_that_others_relay(run, by):
    hub, (judge, revoked) = await run.star(2)
    await until(lambda: revoked.id in judge.network._book.peer_ids())
    names = frozenset([revoked.identity.credential.grant.id]), frozenset()
    names = names if by == "grant" else (frozenset(), frozenset([revoked.id]))
    judge.network.set_revoked(Revocations(*names))
    revoked.network.publish(b"poison")
    await until(lambda: hub.gossip)
    hub.network.set_revoked(Revocations(*names))
    hub.network.publish(b"news")
    hub.network.send(revoked.id, b"private")
    await until(lambda: judge.gossip and not revoked.peers and revoked.warns("The owner revoked"))
    assert (judge.gossip, revoked.gossip, revoked.messages) == ([b"news"], [], [])
    await until(lambda: hub.peers == {judge.id})


async def test_members_stay_when_their_invite_expires_and_latecomers_are_refused(run, monkeypatch):
    token = run.token(expires_at=int(time.time()) + HOUR_S)
    founder = await run.member().start()
    early = await run.node(token).start(founder)
    await founder.linked(early)
    await founder.stop()
    second = await run.node(token).start(early)  # admitted only by a node whose own invite expires
    await early.linked(second)
    await early.stop()
    await second.stop()
    pass_time(monkeypatch, 2 * HOUR_S)
    newcomer = await run.member().start()  # it has met neither
    await newcomer.linked(await second.start(newcomer))
    late = await run.node(token).start(second)
    await until(lambda: late.warns("expired at"))
    assert late.events == []


async def test_latecomers_cannot_vouch_for_each_other(run):
    token = run.token(expires_at=int(time.time()) - 1)
    member = await run.member().start()
    rogue, friend = Rogue(run.node(token), member), Rogue(run.node(token), member)
    chain = (
        friend.admission._welcome(rogue.hello()).voucher[0],
        rogue.admission._welcome(friend.hello()).voucher[0],
    )
    *_, answer = await rogue.greet(hello=dump(rogue.hello(vouchers=(chain * 4,))))
    assert answer.refusal.reason == "invite_expired"


async def test_a_revoked_witness_no_longer_vouches_but_those_who_met_the_member_keep_it(run, monkeypatch):
    token = run.token(expires_at=int(time.time()) + HOUR_S)
    witness = await run.member().start()
    member = await run.node(token).start(witness)
    await witness.linked(member)
    await until(lambda: witness.network._book.has_met(member.id))
    pass_time(monkeypatch, 2 * HOUR_S)
    judge = await run.member().start(member)
    judge.network.set_revoked(Revocations().plus(None, witness.id))
    await until(lambda: judge.warns("expired at"))
    assert witness.network._admission._enrolled(Rogue(member, witness).hello(vouchers=()))


async def test_a_copied_identity_is_refused_and_explained_to_all_three(run):
    hub, original = await run.pair()
    copy = await run.member(key=original.key).start(hub)
    await until(lambda: all(node.warns("a home was copied") for node in (hub, original, copy)))
    assert copy.warns("p2pd join")
    assert (hub.events, copy.events) == ([("connected", original.id)], [])


async def test_copies_that_share_no_neighbour_are_detected(run):
    left = await run.member().start()
    right = await run.node().start(left)
    key = Key.generate()
    copies = [await run.member(key=key).start(hub, listen=(), max_peers=2) for hub in (left, right)]
    for copy in copies:
        copy.network._dialer.max_peers = 1
    await until(lambda: all(copy.warns("has this node's identity") for copy in copies))
