"""Whole runs, with real daemons and light learners."""

import pytest

from tests.harness import finish
from tests.scripted_learner import held_out_loss

pytestmark = pytest.mark.slow


def test_three_nodes_end_on_the_same_bytes_and_each_candidate_counts_once(cluster):
    owner = cluster.found(rounds={"window": "0.5s", "count": 8, "min_peers": 3}).start()
    nodes = [owner, *cluster.grow(2)]
    learners = [node.learn() for node in nodes]

    last = finish(nodes)

    assert last["round"] == 8
    assert len({node.artifact_file(last["artifact"]).read_bytes() for node in nodes}) == 1
    heads = owner.heads()
    assert [head["round"] for head in heads] == list(range(9))
    assert [head["parent"] for head in heads[1:]] == [head["head"] for head in heads[:-1]]
    merged = [candidate for head in heads for candidate in head["candidates"]]
    assert len({candidate["id"] for candidate in merged}) == len(merged)
    assert {candidate["peer_id"] for candidate in merged} == {node.peer_id for node in nodes}
    first = owner.artifact_file(heads[0]["artifact"])
    assert held_out_loss(owner.artifact_file(last["artifact"])) < held_out_loss(first) / 2
    assert [learner.wait(60) for learner in learners] == [0, 0, 0]
    for node in nodes:
        assert "recomputed 0" not in node.cli("verify").stdout
