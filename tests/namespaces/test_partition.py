import pytest

from tests.swarm import ordeals


@pytest.mark.slow
def test_a_2_3_partition_trains_on_both_sides_and_heals_to_the_heavier(internet, cluster):
    lighter, heavier, _ = ordeals.partition(internet, cluster, window_s=1.5, rounds_apart=4)

    last = ordeals.end_soon(cluster.nodes)
    cluster.nodes[0].wait(lambda _: len(cluster.nodes[0].heads()) == last["round"] + 1, "its history")
    chain = {head["head"] for head in cluster.nodes[0].heads()}
    assert (lighter["head"] in chain, heavier["head"] in chain) == (False, True)
