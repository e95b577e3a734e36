"""The same fetch over each kind of link, taking turns."""

import shutil
from collections.abc import Iterator
from datetime import datetime
from statistics import median

import trustme

from benchmarks.speed.figures import MB, Cost, Row, cpu_s, spread, timing, wall_s
from benchmarks.speed.rig import Rig, logged_at
from p2pd.control.net_messages import PingPeer, PingReport
from p2pd.core.home import Home
from p2pd.core.network import Address
from tests.harness import Node, environment, until
from tests.net.support import free_port

HEAD_MB = 512
TARGETS = {"WebSocket": 0.7, "WebSocket with TLS": None, "A relay": 0.5}


def routes(rig: Rig) -> Iterator[Row]:
    size_bytes = rig.size_bytes(HEAD_MB)
    holder, relay_place = rig.holder(size_bytes), f"127.0.0.1:{free_port()}"
    relay = rig.join(listen=[relay_place], bootstrap=[])
    relay.daemon = relay.spawn("-m", "benchmarks.speed.bare_relay", relay.home)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(holder.home / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(holder.home / "tls.pem")
    place = Address.parse(Home(holder.home).settings().listen[0]).host_port
    ways = {
        "TCP": f"{place}/p2p/{holder.peer_id}",
        "WebSocket": f"{place}/ws/p2p/{holder.peer_id}",
        "WebSocket with TLS": f"{place}/wss/p2p/{holder.peer_id}",
        "A relay": f"{relay_place}/p2p/{relay.peer_id}",
    }
    holder.stop()
    # Nothing listens at what it announces, so a joiner has no way but the one that it is given.
    nowhere = f"127.0.0.1:{free_port()}"
    holder.configure(announce=[nowhere], bootstrap=[ways["A relay"]], tls_certificate="tls.pem")
    holder.start().wait(lambda status: status["state"] == "serving" and status["peers"], "its relay")
    results = {name: [] for name in ways}
    for _ in range(rig.repeats):
        for name, address in ways.items():
            results[name].append(_fetch(rig, holder, relay, address))
    direct, direct_rates = zip(*results["TCP"], strict=True)
    for name, target in TARGETS.items():
        costs, rates = zip(*results[name], strict=True)
        share = wall_s(direct) / wall_s(costs)
        cpu_times = median(each.cpu_s for each in costs) / median(each.cpu_s for each in direct)
        yield Row(
            f"{name}: fetch {size_bytes // MB} MB, verified and on disk",
            f"{timing(costs)}: {share:.0%} of TCP's throughput, for {cpu_times:.1f} times its CPU",
            f"TCP: {timing(direct)}",
            f"{target:.0%}" if target else "",
            share >= target if target else None,
        )
        yield Row(
            f"{name}: `p2pd ping`, which stores nothing",
            f"{spread(rates, 'MB/s', 0)}: {median(rates) / median(direct_rates):.0%}",
            f"TCP: {spread(direct_rates, 'MB/s', 0)}",
        )


def _fetch(rig: Rig, holder: Node, relay: Node, address: str) -> tuple[Cost, float]:
    """From the link with the holder until its head is adopted. Then the link's bare rate, in MB/s."""
    joiner = rig.join(listen=[], bootstrap=[address])
    trusting = environment() | {"SSL_CERT_FILE": str(holder.home / "authority.pem")}
    joiner.daemon = joiner.spawn("-m", "p2pd", "run", "--home", joiner.home, env=trusting)
    pids = [node.daemon.pid for node in (joiner, holder, relay)]
    logged_at(joiner, "peer connected")
    before_s = cpu_s(pids)
    adopted_at = logged_at(joiner, "adopted")
    spent_s = cpu_s(pids) - before_s
    (linked,) = until(
        lambda: [e for e in joiner.events("peer connected") if e["peer"] == holder.peer_id[-8:]]
    )
    assert (linked["route"] == "relayed") == address.endswith(relay.peer_id), linked
    ping = joiner.ask(PingPeer(peer_id=holder.peer_id, count=1), PingReport)
    joiner.kill()
    shutil.rmtree(joiner.home)
    cost = Cost(adopted_at - datetime.fromisoformat(linked["timestamp"]).timestamp(), spent_s)
    return cost, ping.download_bytes_per_s / MB
