"""Steps and checks that the mixed-release tests share.

The runs end at a `count` that is set while they stand still, so that no command races with the rounds.
"""

import p2pd
from tests.harness import PATIENCE_S, finish

WINDOW = "0.3s"
FAR_OFF = 1_000_000  # a `count` that no test reaches
OPEN_ROUNDS = 4  # a candidate that is cut already can be merged no further ahead than this


def two_nodes(cluster, founder, joiner, count):
    """A running pair. Each head needs both, so the run stands still while either does not train."""
    owner = founder.found(cluster, rounds={"window": WINDOW, "count": count, "min_peers": 2}).start()
    return owner, joiner.join(cluster).start()


def train_to(count, nodes):
    """Train with each node's own release of the scripted learner, and return the last status."""
    for node in nodes:
        node.wait(lambda status: status["count"] == count or status["round"] is None, f"a count of {count}")
    learners = [node.learn() for node in nodes]
    for node in nodes:
        node.wait_round(count)
    last = finish(nodes)
    assert [learner.wait(PATIENCE_S) for learner in learners] == [0] * len(nodes)
    assert last["round"] == count
    return last


def end_soon(node):
    """Give an open-ended run of one node a `count` that is just ahead, and return that."""
    with p2pd.Client(node.home) as client:
        client.pause()
        count = node.wait_state("paused")["round"] + OPEN_ROUNDS
        node.cli("amend", "--count", count)
        client.resume()
    return count


def chain(heads):
    """What all nodes must agree on. The rest of a head's report is each node's own."""
    shared = ("round", "epoch", "head", "parent", "artifact", "work")
    return [([head[name] for name in shared], [each["id"] for each in head["candidates"]]) for head in heads]


def work_of(node, heads):
    return sum(
        candidate["work"]
        for head in heads
        for candidate in head["candidates"]
        if candidate["peer_id"] == node.peer_id
    )


def assert_no_refusals(nodes):
    for node in nodes:
        assert [peer["last_refusal"] for peer in node.peers() if peer["refusals"]] == []
        assert node.events("refused") == []  # `peers` forgets at a restart, and the log does not


def assert_one_history(nodes):
    """All hold the same chain and last weights, and each node's work is in it."""
    heads = nodes[0].heads()
    assert len({node.artifact_file(heads[-1]["artifact"]).read_bytes() for node in nodes}) == 1
    for node in nodes:
        assert chain(node.heads()) == chain(heads)
        assert node.status()["work"]["merged"] == work_of(node, heads) > 0
    assert_no_refusals(nodes)


def assert_verified(node, releases):
    """Each release checks the node's whole chain, and merges its last heads to the same bytes."""
    for release in releases:
        audit = release.json(node, "verify")
        assert (audit["ok"], audit["problems"], audit["heads"]) == (True, [], len(node.heads()))
        assert audit["recomputed"] >= 1
