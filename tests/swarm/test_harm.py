"""Peers that send harmful updates."""

import pytest

from tests.swarm import ordeals

pytestmark = pytest.mark.slow


def test_harmful_peers_are_left_out_and_told_why(cluster):
    harms = {
        "not_finite": "nan",
        "norm_outlier": ("--delta-times", 1000),
        "work_outlier": ("--work-times", 1000),
    }
    good, bad, (first, last) = ordeals.with_harm(cluster, list(harms.values()), sound=3, rounds=8)

    assert last - 1 < (first - 1) / 10
    assert set().union(*map(ordeals.authors, good[0].heads())) == {node.peer_id for node in good}
    for node, reason in zip(bad, harms, strict=True):
        assert any(
            peer["refusals"].get(reason) for peer in good[0].peers() if peer["peer_id"] == node.peer_id
        )
        assert reason in good[0].cli("peers").stdout
        node.wait(lambda status, reason=reason: any(reason in line for line in status["warnings"]), reason)
    assert any(peer["quarantined"] for peer in good[0].peers())


def test_the_trimmed_mean_learns_beside_a_peer_that_flips_its_deltas(cluster):
    good, bad, (first, last) = ordeals.with_harm(
        cluster, [("--delta-times", -4)], sound=3, rounds=8, trim=0.25
    )

    assert bad[0].peer_id in set().union(*map(ordeals.authors, good[0].heads()))
    assert last - 1 < (first - 1) / 4
