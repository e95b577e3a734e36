"""A node without a learner downloads heads when that is fewer bytes. Here a head is as long as 2 deltas."""

import pytest

from p2pd.rounds.ranking import Ranking
from tests.simulation import records
from tests.simulation.world import World


def with_onlooker(size, index, dials_only=True, **settings):
    world = World(size, **settings)
    onlooker = world.hosts[index]
    onlooker.trains, onlooker.dials_only = False, dials_only
    world.start().until_round(3)
    return world, onlooker


@pytest.mark.parametrize(
    ("trainers", "dials_only", "pulls"), [(4, True, False), (2, True, True), (4, False, True)]
)
def test_candidates_are_left_alone_only_if_they_are_more_and_the_node_is_no_hub(trainers, dials_only, pulls):
    world, onlooker = with_onlooker(trainers + 1, trainers, dials_only)
    world.until_round(10)

    assert any(each.candidate.start.round > 3 for each in onlooker.ledger.by_id.values()) == pulls
    assert [head.round for _, head in onlooker.adoptions][-7:] == list(range(4, 11))


def test_a_head_is_not_taken_on_its_proposers_word():
    world, onlooker = with_onlooker(6, 5)
    faulty = world.by_id[Ranking(onlooker.ledger.signed_tip).first(1)[0]]
    faulty.merge = records.wrong_merge
    world.referee.faulty.add(faulty)
    world.until_round(12, [host for host in world.hosts if host is not faulty])

    wrong = faulty.adoptions[4][1]
    assert wrong.round == 4
    assert wrong.id not in world.referee.heads  # those that a sound node adopted


def test_the_only_way_between_two_halves_relays_when_the_round_is_overdue():
    world, _ = with_onlooker(5, 2, shape="line", min_peers=4)
    world.until_round(10)
