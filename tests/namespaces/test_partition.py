import pytest

from tests.swarm import ordeals


@pytest.mark.slow
def test_a_2_3_partition_trains_on_both_sides_and_heals_with_the_work_of_both(internet, cluster):
    *sides, _ = ordeals.partition(internet, cluster, window_s=1.5, rounds_apart=4)

    last = ordeals.end_soon(cluster.nodes)
    cluster.nodes[0].wait(lambda _: len(cluster.nodes[0].heads()) == last["round"] + 1, "its history")
    chain = {head["head"] for head in cluster.nodes[0].heads()}
    # Which side has done more work, and so keeps its chain, depends on the machine's load.
    assert sorted(side["head"] in chain for side in sides) == [False, True]
    for node in cluster.nodes:
        node.wait(lambda status: status["work"]["merged"] == status["work"]["cut"], "all of its work")
