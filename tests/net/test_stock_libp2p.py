"""The wire is libp2p's own: a stock host can be admitted, and its stock gossipsub understands ours."""

import trio
from libp2p import new_host
from libp2p.crypto import ed25519, x25519
from libp2p.peer.peerinfo import info_from_p2p_addr
from libp2p.pubsub.gossipsub import GossipSub
from libp2p.pubsub.pubsub import Pubsub
from libp2p.security.noise.transport import Transport as Noise
from libp2p.tools.anyio_service import background_trio_service
from libp2p.utils.varint import encode_varint_prefixed, read_varint_prefixed_bytes
from multiaddr import Multiaddr

from p2pd.net import frames
from p2pd.net.frames import Greeting, Welcome
from tests.net.rogue import Rogue
from tests.net.support import PATIENCE_S, until


async def test_a_stock_host_is_admitted_and_gossips_both_ways(run):
    node, guest = await run.member().start(), run.node()
    pair = ed25519.create_new_key_pair(guest.key.seed)
    host = new_host(pair, sec_opt={"/noise": Noise(pair, x25519.create_new_key_pair().private_key)})
    router = GossipSub([frames.GOSSIP], degree=6, degree_low=4, degree_high=12, heartbeat_interval=1)
    pubsub, topic = Pubsub(host, router), f"p2pd/1/{run.manifest.id}"

    async def ignore(stream):
        await trio.sleep_forever()

    for protocol in (frames.NOTES, frames.MESSAGES):
        host.set_stream_handler(protocol, ignore)

    def frame(**fields):
        return encode_varint_prefixed(Greeting(version=1, release="stock", **fields).encode())

    async with host.run([]), background_trio_service(pubsub), background_trio_service(router):
        with trio.fail_after(PATIENCE_S):
            subscription = await pubsub.subscribe(topic)
            target = info_from_p2p_addr(Multiaddr(node.address))
            await host.connect(target)
            stream = await host.new_stream(target.peer_id, [frames.ADMISSION])
            await stream.write(frame(hello=Rogue(guest, node).hello()))
            assert Greeting.decode(await read_varint_prefixed_bytes(stream)).welcome.manifest == run.manifest
            await stream.write(frame(welcome=Welcome()))
            await until(lambda: guest.id in node.peers)
            node.network.publish(b"to stock")
            assert (await subscription.get()).data == b"to stock"
            # The stream that it opened on connecting came before admission, and was declined.
            assert await pubsub.ensure_peer_stream(target.peer_id, PATIENCE_S)
            await until(lambda: target.peer_id in router.mesh[topic])
            await pubsub.publish(topic, b"from stock")
            await until(lambda: node.gossip == [b"from stock"])
