"""A member that breaks a rule of the wire is named, and the node goes on."""

import struct
from contextlib import suppress

import pytest
from libp2p.pubsub.pb.rpc_pb2 import RPC
from libp2p.utils.varint import encode_uvarint

from p2pd.net import frames, gossip
from p2pd.net.errors import LinkError
from p2pd.net.frames import MAX_STREAMS
from p2pd.net.link import CONTROL_WINDOW_BYTES, MAX_MESSAGE_BYTES, SILENCE_S
from p2pd.net.transport.fast_muxer import DATA, PING, RST, SYN, WINDOW
from tests.net.rogue import Rogue
from tests.net.support import noise, until

pytestmark = pytest.mark.slow


@pytest.fixture
def transport():
    return "fast"


both_transports = pytest.mark.parametrize("transport", ["fast", "stock"])


@pytest.fixture
async def rogue(run, transport):
    """Afterwards, the node that it faced must still admit and serve a newcomer."""
    made = await Rogue(run.node(), await run.member().start(transport=transport)).join()
    yield made
    newcomer = await run.node().start(made.target)
    assert await newcomer.network.fetch(made.target.hold(b"still here").ref, patience_s=60)


@pytest.mark.parametrize(
    ("protocol", "data", "reason"),
    [
        (frames.MESSAGES, encode_uvarint(MAX_MESSAGE_BYTES + 1), "too_large"),
        (frames.MESSAGES, b"\x80" * 20, "too_large"),
        (frames.NOTES, encode_uvarint(frames.MAX_NOTE_BYTES + 1), "too_large"),
        (frames.NOTES, b"\x01\xc1", "malformed"),
        (frames.NOTES, b"\x01\x80", "malformed"),
        (frames.GOSSIP, encode_uvarint(gossip.MAX_RPC_BYTES + 1), "too_large"),
        (frames.GOSSIP, b"\x02\xff\xff", "malformed"),
        (frames.CHUNKS, b"\x01x", "unasked"),
    ],
)
async def test_a_bad_frame_ends_the_link(rogue, protocol, data, reason):
    stream = await (rogue.bulk if protocol == frames.CHUNKS else rogue.control).open(protocol)
    await stream.write(data)
    assert await rogue.dropped_for() == reason


async def test_too_many_wants(rogue):
    await rogue.post(*(frames.WantArtifact(artifact=f"{n:064x}") for n in range(frames.MAX_WANTS + 1)))
    assert await rogue.dropped_for() == "too_many_wants"


async def test_too_many_requests(rogue):
    descriptor = rogue.target.hold(noise(1 << 20))
    await rogue.post(*[frames.Get(artifact=descriptor.id, chunk=0)] * (frames.MAX_GETS + 2))
    assert await rogue.dropped_for() == "too_many_requests"


@both_transports
async def test_too_many_streams(rogue):
    with suppress(LinkError), rogue.control.using():
        for _ in range(2 * MAX_STREAMS):
            await rogue.control._muxer.open_stream()
    assert await rogue.dropped_for() == "too_many_streams"


@both_transports
async def test_writing_past_a_window(rogue):
    stream = await rogue.control.open(frames.NOTES)
    note = frames.Note(body=frames.Pong(number=0)).encode()
    notes = (encode_uvarint(len(note)) + note) * 2000  # read at a limited rate, so they pile up
    with suppress(LinkError), rogue.control.using():
        for _ in range(3 * CONTROL_WINDOW_BYTES // len(notes)):
            await rogue.control._muxer._write_frame(
                struct.pack("!BBHII", 0, 0, 0, stream._stream.stream_id, len(notes)) + notes
            )
    assert await rogue.dropped_for() == "too_large"


@both_transports
@pytest.mark.parametrize("noise_intact", [True, False])
async def test_garbage_under_the_streams_ends_only_that_link(rogue, noise_intact):
    layer = rogue.control._muxer.secured_conn if noise_intact else rogue.control.pipe
    await layer.write(b"\0\0\0\0\0\0\0\1\xff\xff\xff\xff" if noise_intact else b"\0\x40" + noise(64))
    await until(lambda: ("disconnected", rogue.node.id) in rogue.target.events)


def yamux(kind, flags, stream, length, version=0):
    return struct.pack("!BBHII", version, kind, flags, stream, length)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        pytest.param(yamux(DATA, 0, 1, 0, version=1), "malformed", id="version"),
        pytest.param(yamux(4, 0, 1, 0), "malformed", id="kind"),
        pytest.param(yamux(WINDOW, SYN, 0, 0), "malformed", id="stream 0"),
        pytest.param(yamux(WINDOW, SYN, 100, 0), "malformed", id="the listener's number"),
        pytest.param(yamux(WINDOW, SYN, 101, 0) * 2, "malformed", id="opened twice"),
        pytest.param(yamux(DATA, 0, 101, CONTROL_WINDOW_BYTES + 1), "too_large", id="long, for no stream"),
        pytest.param(yamux(WINDOW, SYN | RST, 101, 0) * 100, "too_many_streams", id="opened and reset"),
    ],
)
async def test_a_bad_yamux_frame_ends_the_link(rogue, data, reason):
    await rogue.control._muxer.secured_conn.write(data)
    assert await rogue.dropped_for() == reason


async def test_frames_may_be_cut_into_records_anywhere(rogue):
    stream = await rogue.control.open(frames.MESSAGES)
    stray = yamux(DATA, 0, 101, 3) + b"abc" + yamux(PING, SYN, 0, 7)
    seal, records = rogue.control._muxer.secured_conn.conn.encrypt, b""
    for byte in stray + yamux(DATA, 0, stream._stream.stream_id, 3) + b"\x02hi":
        records += b"\0\x10" + seal(b"") + b"\0\x11" + seal(bytes([byte]))
    await rogue.control.pipe.write(records)
    await until(lambda: rogue.target.messages == [(rogue.node.id, b"hi")])


async def test_a_replayed_record_ends_the_link(rogue):
    sealed = rogue.control._muxer.secured_conn.conn.encrypt(yamux(PING, SYN, 0, 7))
    await rogue.control.pipe.write((len(sealed).to_bytes(2, "big") + sealed) * 2)
    await until(lambda: ("disconnected", rogue.node.id) in rogue.target.events, SILENCE_S / 2)


async def test_gossip_that_is_unsigned_forged_or_off_topic_is_not_delivered(run, rogue):
    honest = gossip.Gossip(rogue.node.key, run.manifest.id, lambda *_: True)
    unsigned, forged, off_topic, stunted, sound = (honest.signed(bytes([n])) for n in range(5))
    unsigned.ClearField("signature")
    forged.data = b"other"
    off_topic.topicIDs[:] = ["other"]
    stunted.from_id = b"\xff" * 38
    stream = await rogue.control.open(frames.GOSSIP)
    await stream.send(RPC(publish=[unsigned, forged, off_topic, stunted, sound]).SerializeToString())
    await until(lambda: rogue.target.gossip)
    assert rogue.target.gossip == [bytes([4])]
    assert rogue.target.refusals == [(rogue.node.id, "bad_signature")] * 4
