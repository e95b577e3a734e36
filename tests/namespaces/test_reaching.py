"""Whole swarms behind real proxies and routers."""

import time
from contextlib import closing
from datetime import datetime

import pytest

from tests.harness import finish, until
from tests.namespaces.internet import PORT
from tests.namespaces.support import (
    address_of,
    authors,
    doctor,
    found,
    invite,
    join,
    link_between,
    start,
    wait_linked,
    wait_route,
)
from tests.net.servers import PASS_WEBSOCKET, PASSWORD, USER, Servers

pytestmark = [pytest.mark.slow, pytest.mark.long]
IDLE_LIMIT_S = 12
VALUES = 1_500_000  # a candidate of several chunks


def logged_at(event):
    return datetime.fromisoformat(event["timestamp"]).timestamp()


def two_homes(internet, cluster, homes, hubs=1):
    """Two trainers that are not started yet, and running hubs without a learner."""
    owner = found(cluster, homes[0], min_peers=2)
    token, clouds = invite(owner), [internet.host() for _ in range(hubs)]
    reachable = [join(cluster, cloud, token) for cloud in clouds]
    friend = join(cluster, homes[1], token)
    for node in (owner, friend):
        node.configure(bootstrap=list(map(address_of, reachable, clouds)))
    start(*reachable)
    return owner, friend, reachable


def assert_all_work_so_far_is_merged(trainers):
    for node, cut in [(node, node.status()["work"]["cut"]) for node in trainers]:
        status = node.wait(lambda now, cut=cut: now["work"]["merged"] + now["work"]["lost"] >= cut, "a head")
        print(f"round {status['round']}: {status['work']}")
        assert (status["work"]["lost"], cut > 0) == (0, True), status["work"]


def test_nodes_behind_an_http_and_a_socks_proxy_train_with_one_behind_nginx(internet, cluster, tmp_path):
    cloud, gateway, clients = internet.host(), internet.host(), [internet.host(), internet.host()]
    (hosts_file := tmp_path / "hosts").write_text(f"{cloud.address} hub.test\n")  # only the proxies have it
    for client in clients:
        client.let_out_only_to(gateway)
        client.drop_incoming()
    with closing(Servers(tmp_path)) as servers:
        limits = f"proxy_read_timeout {IDLE_LIMIT_S}s; proxy_send_timeout {IDLE_LIMIT_S}s;"
        location = f"location / {{ proxy_pass http://127.0.0.1:{PORT}; {PASS_WEBSOCKET} {limits} }}"
        servers.nginx(location, servers.certificate("hub.test"), cloud, 443)
        rules = (f"BasicAuth {USER} {PASSWORD}", "ConnectPort 443", f"Timeout {IDLE_LIMIT_S}")
        http = servers.http_proxy(*rules, host=gateway.knowing(hosts_file))
        socks = servers.socks_proxy("-u", USER, "-P", PASSWORD, host=gateway.knowing(hosts_file))
        for client in clients:
            client.prefix += ("env", f"SSL_CERT_FILE={servers.authority_file}")
        clients[1].prefix += (f"ALL_PROXY=socks5://{USER}:{PASSWORD}@{socks}",)
        owner = cluster.found(
            *("--listen", f"127.0.0.1:{PORT}", "--announce", "wss://hub.test"),
            prefix=cloud.prefix,
            rounds={"window": "1s", "count": 4, "min_peers": 3},
        )
        by_http = join(cluster, clients[0], None, "--proxy", f"http://{USER}:{PASSWORD}@{http}")
        by_socks = join(cluster, clients[1])
        for node in cluster.nodes:
            node.configure(log_level="debug")
        start(*cluster.nodes)
        for node in (by_http, by_socks):
            wait_route(node, owner, "proxied")
            wait_route(owner, node, "proxied")
        wait_route(by_http, by_socks, "relayed")

        time.sleep(2.5 * IDLE_LIMIT_S)  # with no learner, the bulk connections have nothing to carry
        for node in cluster.nodes:
            node.learn("--size", VALUES, "--step-s", 0.3)
        finish(cluster.nodes)

        assert authors(owner) == {node.peer_id for node in cluster.nodes}
        assert [event for node in cluster.nodes for event in node.events("peer disconnected")] == []
        checks = doctor(by_http)
        assert checks["ways out"]["message"] == (
            "Works: WebSocket with TLS through the proxy. Fails: WebSocket with TLS directly."
        )
        assert (checks["ways out"]["outcome"], checks["bootstrap"]["outcome"]) == ("ok", "ok")
        table = by_http.cli("peers").stdout
        assert ("proxied" in table, "relayed" in table) == (True, True)
        shown = f"{checks}{table}{by_http.peers()}{by_http.status()}{doctor(by_socks)}"
        assert PASSWORD not in shown + "".join(node.log() for node in cluster.nodes)
        files = [file for node in cluster.nodes for file in node.home.rglob("*") if file.is_file()]
        assert [file for file in files if PASSWORD.encode() in file.read_bytes()] == [
            by_http.home / "node.toml"
        ]
        assert not (by_http.home / "node.toml").stat().st_mode & 0o007


def test_behind_routers_that_keep_ports_nodes_go_direct_spare_the_hub_and_fall_back(internet, cluster):
    homes = [internet.behind_nat(keeps_ports=True) for _ in range(2)]
    owner, friend, (hub,) = two_homes(internet, cluster, homes)
    wait_linked(owner.start(), hub)
    took_s = []
    for _ in range(10):
        if friend.daemon:
            friend.stop()
        before = len(friend.events("peer connected"))
        wait_route(friend.start(), owner, "direct")
        first, *_, last = friend.events("peer connected")[before:]
        took_s.append(logged_at(last) - logged_at(first))
    print("seconds from the link with the hub to the direct one:", [round(each, 1) for each in took_s])
    assert sum(each < 10 for each in took_s) >= 9

    for trainer in (owner, friend):
        trainer.learn("--size", 4 * VALUES, "--step-s", 0.3)
    for trainer in (owner, friend):
        trainer.wait_round(1)  # the genesis is no candidate

    def sent_bytes():
        by_hub = sum(peer["sent_bytes"] for peer in hub.peers())
        return by_hub, link_between(owner, friend)["sent_bytes"] + link_between(friend, owner)["sent_bytes"]

    before = sent_bytes()
    owner.wait_round(owner.status()["round"] + 6)
    by_hub, direct = (now - then for now, then in zip(sent_bytes(), before, strict=True))
    print(f"the hub sent {by_hub} bytes, and the trainers each other {direct}")
    assert by_hub < 0.1 * (by_hub + direct)
    assert "keeps port numbers" in doctor(friend)["router"]["message"]

    homes[0].filter("output", f"ip daddr {homes[1].outside} drop")  # the hole closes, without a word
    reached, began = owner.status()["round"], time.monotonic()
    wait_route(owner, friend, "relayed")
    rounds = owner.status()["round"] - reached
    print(f"relayed again after {time.monotonic() - began:.1f} s, in which {rounds} heads were made")
    assert_all_work_so_far_is_merged([owner, friend])


def test_behind_routers_that_randomise_ports_they_stay_relayed_and_outlive_the_relay(internet, cluster):
    owner, friend, hubs = two_homes(internet, cluster, [internet.behind_nat() for _ in range(2)], hubs=2)
    trainers = owner, friend
    start(*trainers)
    for node in trainers:
        wait_linked(node, *hubs)
        node.learn("--size", VALUES, "--step-s", 0.3)
    until(lambda: any(node.events("link stays relayed") for node in trainers), "hole punching to fail")
    wait_route(owner, friend, "relayed")
    owner.wait_round(3)
    assert_all_work_so_far_is_merged(trainers)
    router = doctor(friend)["router"]
    assert (router["reason"], "forward TCP port 4710" in router["remedy"]) == ("random_ports", True)
    used, spare = sorted(hubs, key=lambda hub: hub.peer_id != link_between(owner, friend)["via"])

    used.kill()

    began = time.monotonic()
    owner.wait(lambda _: link_between(owner, friend).get("via") == spare.peer_id, "the other relay")
    print(f"linked through the other relay after {time.monotonic() - began:.1f} s")
    owner.wait_round(owner.status()["round"] + 3)
    assert_all_work_so_far_is_merged(trainers)
