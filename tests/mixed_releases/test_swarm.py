"""Old and new nodes in one swarm, with either as its founder."""

import pytest

from tests.harness import finish, until
from tests.mixed_releases.support import (
    assert_no_refusals,
    assert_one_history,
    assert_verified,
    chain,
    train_to,
    two_nodes,
)
from tests.net.support import free_port
from tests.scripted_learner import held_out_loss

pytestmark = pytest.mark.slow
STRETCH = 8  # rounds; more than a joiner gets with the tip, so that it must ask for history
MAX_ROUNDS = 8 * STRETCH


def took_a_head_from(node, peer):
    return any(head["proposer"] == peer.peer_id for head in node.heads()[1:])


def test_two_releases_train_steer_and_serve_one_run(cluster, pair):
    founder, joiner = pair
    nodes = owner, member = two_nodes(cluster, founder, joiner, STRETCH)
    count = train_to(STRETCH, nodes)["round"]
    # A hash picks each round's proposer, so one node may have proposed them all so far.
    while not (took_a_head_from(owner, member) and took_a_head_from(member, owner)):
        assert count < MAX_ROUNDS, "one release never adopts the other's heads"
        count += STRETCH
        owner.cli("amend", "--count", count)
        train_to(count, nodes)

    assert_one_history(nodes)
    heads = member.heads()
    first, last = (member.artifact_file(head["artifact"]) for head in (heads[0], heads[-1]))
    assert held_out_loss(last) < held_out_loss(first)

    # Without learners the run stays on the head that it is put back on.
    target = heads[-2]
    owner.cli("rollback", target["round"])
    rolled_back = member.wait(lambda status: status["epoch"] == 1, "the rollback")
    assert (rolled_back["round"], rolled_back["artifact"]) == (target["round"], target["artifact"])

    count += 2
    owner.cli("amend", "--count", count, "--window", "0.2s")
    assert train_to(count, nodes)["epoch"] == 1
    assert member.status()["timing"]["window_s"] == 0.2
    assert_one_history(nodes)
    for node in nodes:
        assert_verified(node, pair)

    member.stop()  # leaves the latecomer only the other release to download from
    latecomer = joiner.join(cluster).start()
    last = finish([owner, latecomer])
    until(lambda: len(latecomer.heads()) == count + 1, "the history")
    assert chain(latecomer.heads()) == chain(owner.heads())
    weights = [node.artifact_file(last["artifact"]).read_bytes() for node in (owner, latecomer)]
    assert weights[0] == weights[1]
    assert founder.json(latecomer, "verify")["heads"] == count + 1
    assert_no_refusals([owner, latecomer])


@pytest.mark.long
def test_an_old_node_trains_beside_websocket_and_relayed_links(cluster, old, new):
    listen = ("--listen", "127.0.0.1:0", "--listen", "127.0.0.1:0/ws")
    hub = new.found(cluster, *listen, rounds={"window": "0.3s", "count": 4, "min_peers": 4}).start()
    invited = hub.cli("invite")
    web = invited.stderr.split("--bootstrap ")[1].split()[0]
    nodes = elder, one, other = [each.join(cluster, token=invited.stdout.strip()) for each in (old, new, new)]
    one.configure(bootstrap=[web], listen=[])
    other.configure(listen=["127.0.0.1:0/ws"], announce=[f"ws://127.0.0.1:{free_port()}"])
    for node in nodes:
        node.start(wait=False)
    for node in nodes:
        node.wait_until_up()
    one.wait(lambda _: "relayed" in {peer["route"] for peer in one.peers()}, "a relayed link")
    elder.wait(lambda status: status["peers"] == 3, "every new node to dial it")

    train_to(4, [hub, *nodes])

    assert_one_history(nodes)
    assert elder.events("peer disconnected") == elder.events("network trouble") == []
    other.configure(bootstrap=[elder.status()["addresses"][0]])
    other.cli("doctor", check=False)
    assert elder.events("network trouble") == []
