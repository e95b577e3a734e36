"""Seeded nonsense at every layer of a running node. It may drop the link, but nothing may surprise it.

P2PD_FUZZ_SEEDS=500 makes a longer run.
"""

import os
import random
import struct
from contextlib import suppress

import pytest
import trio
from libp2p.pubsub.pb.rpc_pb2 import RPC
from structlog.testing import capture_logs

from p2pd.core.network import Address
from p2pd.net import frames, gossip
from p2pd.net.errors import LinkError
from p2pd.net.peers import admission
from p2pd.net.transport.sockets import connect
from tests.net.rogue import Rogue
from tests.net.support import PATIENCE_S, describe, noise, until

pytestmark = pytest.mark.slow

SEEDS = int(os.environ.get("P2PD_FUZZ_SEEDS", "8"))
WANTED = describe(noise(4000, 1), 1000)


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([0, 0, 0, 1, 1, 4])):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
    return bytes(data)


async def handshake(rng, rogue, held):
    pipe = await connect(Address.parse(rogue.target.address))
    rogue.node.nursery.start_soon(pipe.pump)
    size = rng.choice([0, 31, 32, 33, 500])
    opening = b"\x13/multistream/1.0.0\n\x07/noise\n" + struct.pack("!H", size) + rng.randbytes(size)
    await pipe.write(damaged(rng, opening) + b"\0\x60" + rng.randbytes(0x60))
    with trio.move_on_after(0.1), suppress(LinkError):
        await pipe.read(1000)
    await pipe.close()


async def greeting(rng, rogue, held):
    rogue.control = await rogue.connect()
    stream = await rogue.control.open(frames.ADMISSION)
    hello = rogue.hello(purpose=rng.choice(["control", "bulk", "probe"]))
    for fields in ({"hello": hello}, {"welcome": frames.Welcome()}):
        await stream.send(damaged(rng, frames.Greeting(version=1, release="0", **fields).encode()))


async def muxer(rng, rogue, held):
    await rogue.join()
    for _ in range(20):
        kind, size = rng.randrange(5), rng.choice([0, 1, 20, 1000])
        header = struct.pack("!BBHII", 0, kind, rng.randrange(16), rng.randrange(12), size)
        with (connection := rng.choice([rogue.control, rogue.bulk])).using():
            await connection._muxer._write_frame(header + rng.randbytes(size if kind == 0 else 0))


async def transfer(rng, rogue, held):
    """Well-formed notes in an order that makes no sense, and answers that may or may not fit."""
    await rogue.join()
    notes, chunks = await rogue.control.open(frames.NOTES), await rogue.bulk.open(frames.CHUNKS)
    for _ in range(30):
        artifact, index = rng.choice([held.id, WANTED.id, WANTED.id, "0" * 64]), rng.randrange(6)
        body = rng.choice(
            [
                frames.Have(artifact=artifact, whole=rng.random() < 0.5, chunks=(index, index + 1)),
                frames.Get(artifact=artifact, chunk=rng.choice([None, index])),
                rng.choice([frames.WantArtifact, frames.UnwantArtifact, frames.Coming])(artifact=artifact),
                rng.choice([frames.Ping, frames.Pong])(number=index),
            ]
        )
        await notes.send(frames.Note(body=body).encode())
        await trio.sleep(0.005)
        if any(donor.requests for donor in rogue.target.network._fetcher._donors.values()):
            await chunks.send(damaged(rng, rng.choice([b"", WANTED.encode(), WANTED.encode(), bytes(1000)])))


async def rumour(rng, rogue, held):
    await rogue.join()
    author = gossip.Gossip(rogue.node.key, rogue.node.identity.run, lambda *_: True)
    stream = await rogue.control.open(frames.GOSSIP)
    for _ in range(30):
        await stream.send(damaged(rng, RPC(publish=[author.signed(rng.randbytes(9))]).SerializeToString()))


@pytest.mark.parametrize("layer", [handshake, greeting, muxer, transfer, rumour])
async def test_nonsense_raises_nothing_unexpected_and_the_node_goes_on(run, monkeypatch, nursery, layer):
    monkeypatch.setattr(admission, "LINGER_S", 0.05)
    node = await run.member().start()
    held = node.hold(noise(4000), 1000)
    nursery.start_soon(lambda: node.network.fetch(WANTED.ref, patience_s=10 * PATIENCE_S))
    with capture_logs() as lines:
        for seed in range(SEEDS):
            rogue = Rogue(run.node(), node)
            with trio.fail_after(PATIENCE_S), suppress(LinkError):
                await layer(random.Random(seed), rogue, held)
            if control := getattr(rogue, "control", None):
                with trio.move_on_after(0.1):  # a moment to read it all
                    await control.pipe.closed.wait()
                control.close()
            await until(lambda: not node.peers)
            rogue.node.store.close()
            assert [line for line in lines if line["log_level"] == "error"] == [], f"seed {seed}"
    honest = await run.node().start(node)
    honest.hold(noise(4000, 1), 1000)
    assert await honest.network.fetch(held.ref, patience_s=PATIENCE_S)
    assert await node.network.fetch(WANTED.ref, patience_s=PATIENCE_S)
