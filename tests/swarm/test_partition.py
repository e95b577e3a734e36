import pytest

from tests.namespaces.conftest import internet  # noqa: F401
from tests.swarm import ordeals


@pytest.mark.slow
def test_a_2_3_partition_trains_on_both_sides_and_heals_to_the_heavier(internet, cluster):  # noqa: F811
    healing = ordeals.partition(internet, cluster, window_s=1.5, rounds_apart=3)

    chain = {head["head"] for head in ordeals.end_and_verify(cluster.nodes) and cluster.nodes[0].heads()}
    assert healing.heavier in chain
    assert healing.lighter not in chain
