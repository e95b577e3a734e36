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

    assert any(peer["quarantined"] for peer in good[0].peers())  # first, since it wears off
    assert last - 1 < (first - 1) / 10
    assert set().union(*map(ordeals.authors, good[0].heads())) == {node.peer_id for node in good}
    for node, reason in zip(bad, harms, strict=True):
        assert any(
            peer["refusals"].get(reason) for peer in good[0].peers() if peer["peer_id"] == node.peer_id
        )
        assert reason in good[0].cli("peers").stdout
        node.wait(lambda status, reason=reason: any(reason in line for line in status["warnings"]), reason)


def test_the_trimmed_mean_learns_beside_a_peer_that_flips_its_deltas(cluster):
    good, bad, (first, last) = ordeals.with_harm(
        cluster, [("--delta-times", -4)], sound=3, rounds=8, trim=0.25
    )

    assert bad[0].peer_id in set().union(*map(ordeals.authors, good[0].heads()))
    assert last - 1 < (first - 1) / 4


def test_a_harmful_branch_is_not_joined_and_both_sides_say_why(cluster):
    owner = cluster.found(rounds={"window": "0.1s"}).start()
    (spoilt,) = cluster.grow(1)
    owner.learn("--speed", 1000)
    spoilt.wait_round(2)
    spoilt.stop()
    owner.wait_round(spoilt.events("adopted")[-1]["round"] + 20)
    owner.stop()
    apart = spoilt.start().status()["round"]
    learner = spoilt.learn("--drift", 1000)
    spoilt.wait_round(apart + 20)
    learner.kill()

    owner.start()
    spoilt.wait(lambda status: any("harmful_branch" in line for line in status["warnings"]), "the reason")
    assert spoilt.events("branch not joined")[0]["reason"] == "harmful_branch"
    owner.wait_round(owner.status()["round"] + 20)
    assert not any(head["joined"] for head in owner.heads())
