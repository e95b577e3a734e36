"""Ordinary situations in which protocol 1 throws training away. A window is 10 s of virtual time."""

from unittest import mock

import pytest

from p2pd.control.messages import WorkReport
from p2pd.daemon.operator.work_report import work_report
from p2pd.daemon.operator.work_warnings import about_own_work, absent_authors
from p2pd.rounds.weighing import NORM_CAP
from tests.simulation.chaos import check_agreement
from tests.simulation.stories import authors, chain, merged, round_times_s, steady
from tests.simulation.world import World

pytestmark = pytest.mark.slow


def kept_share(world, hosts):
    kept, total = world.referee.kept(world.hosts[0].tip, [cut for host in hosts for cut in host.cuts])
    return kept / total


def warnings(host):
    cut, lost = (sum(each.work for each in cuts) for cuts in (host.cuts, host.lost))
    return " ".join(about_own_work(host.view, WorkReport(cut=cut, merged=cut - lost, open=0, lost=lost)))


def apart(world, side, rounds):
    """Cut `side` off for so many rounds. Returns the other hosts."""
    rest = [host for host in world.hosts if host not in side]
    world.network.cut(side, rest)
    world.until_round(world.hosts[0].tip.round + rounds)
    return rest


@pytest.mark.parametrize("protocol", [1, 2])
def test_work_on_its_way_through_a_slow_commit_never_shows_as_lost(protocol):
    world = World(2, protocol=protocol, window=2.0)
    host = world.hosts[0]
    for each in world.hosts:
        each.disk_s, each.transfer_s = 0.1, 0.01
    world.start().until_round(1)
    cuts_on_their_way = 0
    while host.tip.round < 8:
        committed = host.ledger.signed_tip
        world.run(0.02)
        # A simulated commit shows at once, and a real one only when it ends.
        with mock.patch.object(host.ledger, "signed_tip", committed):
            work = work_report(host.ledger, host.view, host.peer_id)
        assert (work.lost, work.merged + work.open) == (0, work.cut)
        cuts_on_their_way += host.view.cut_work < work.cut
    assert cuts_on_their_way


# Unequal machines


@pytest.mark.parametrize("ratio", [50, 1000])
@pytest.mark.parametrize(("fast", "slow"), [(1, 1), (1, 2), (2, 1), (2, 5), (5, 1)])
@pytest.mark.parametrize("needs_all", [False, True])
def test_any_mix_of_fast_and_slow_nodes_counts_in_full_and_keeps_its_pace(ratio, fast, slow, needs_all):
    world = World(fast + slow, count=8, min_peers=fast + slow if needs_all else 1)
    for host in world.hosts[:fast]:
        host.speed *= ratio
    check_agreement(world.start())

    assert kept_share(world, world.hosts[:fast]) == kept_share(world, world.hosts[fast:]) == 1
    assert not any(host.refusals for host in world.hosts)
    assert max(round_times_s(world.hosts[0], 2, 7)) < 11


def test_a_fast_node_that_joins_slow_ones_counts_from_its_first_round():
    world = World(4, count=12)
    *slow, fast = world.hosts
    fast.speed *= 1000
    world.start(slow).until_round(5, slow)
    fast.start()
    check_agreement(world)

    assert kept_share(world, [fast]) == 1


def test_a_warm_up_is_not_capped_for_outgrowing_its_first_round():
    world = World(4)
    for host in world.hosts:
        host.norm_times = 0.002
    world.start().until_round(1)
    for host in world.hosts:
        host.norm_times = 1.0
    world.until_round(5)

    assert {part.scale for signed in chain(world.hosts[0]) for part in signed.head.contributions} == {1}


def test_a_candidate_that_is_damaged_before_anyone_has_it_is_reported_as_lost():
    world = steady(3, min_peers=2)
    alone = world.hosts[2]
    world.network.cut([alone], world.hosts[:2])
    world.until(lambda: alone.view.open_work, "a cut")
    alone.corrupt(alone.cuts[-1].delta.id)
    world.run(0)

    assert alone.lost == alone.cuts[-1:]
    assert "Check this node's disk" in warnings(alone)


def test_a_joiner_gets_a_head_though_rounds_are_shorter_than_a_round_trip():
    world = World(2, window=0.1)
    owner, joiner = world.hosts
    world.network.delay_s = 0.5
    world.start([owner]).until_round(20)
    joiner.start()

    world.until(lambda: joiner.tip, "head for the joiner", within_s=10)


def test_protocol_1_says_that_it_caps_a_fast_node():
    world = World(3, protocol=1)
    fast = world.hosts[0]
    fast.speed *= 50
    world.start().until_round(6)

    assert kept_share(world, [fast]) < 0.25
    assert "was capped" in warnings(fast)
    assert "protocol 2 would keep it" in warnings(fast)


def test_max_weight_bounds_a_member_that_inflates_both_work_and_norm():
    world = steady(5, max_weight=3)
    cheat = world.hosts[4]
    cheat.work_times = cheat.norm_times = 80
    world.until_round(12)

    for signed in chain(world.hosts[0])[5:]:
        parts = {part.author: part for part in signed.head.contributions}
        part = parts.pop(cheat.peer_id)
        most = max(other.work for other in parts.values())
        (candidate,) = (each.candidate for each in signed.candidates if each.candidate.id in part.candidates)
        assert part.weight <= 3.1 * most
        assert part.scale * candidate.norm <= 3.1 * NORM_CAP * most**0.5
    assert "was capped" in warnings(cheat)


def test_a_sound_author_that_is_a_little_late_is_waited_for_in_place_of_an_outlier():
    world = steady(5, min_peers=4)
    cheat, late = world.hosts[3:]
    cheat.norm_times = 1000
    world.run(9)
    late.freeze()
    world.run(9)  # past the grace period
    late.thaw()
    world.until_round(6)

    assert not any(cheat.peer_id in authors(signed) for signed in chain(world.hosts[0])[4:])


# Slow steps and thin links


@pytest.mark.parametrize("min_peers", [1, 3])
def test_a_step_of_six_windows_counts_and_holds_nobody_up(min_peers):
    world = World(3, min_peers=min_peers)
    slow = world.hosts[2]
    slow.step_s, slow.speed = 60.0, slow.speed / 50
    world.start().until_round(30)
    started = world.now
    world.until_round(50)

    assert world.now - started < 20 * 13
    assert "round(s) late" in warnings(slow)
    assert "Take smaller steps" in warnings(slow)
    check_agreement(world)
    assert world.kept_share == 1


@pytest.mark.parametrize("direction", ["up_s", "down_s"])
@pytest.mark.parametrize("thin", [0, 2], ids=["the owner", "a joiner"])
def test_a_link_that_takes_three_windows_for_a_candidate_loses_no_work(direction, thin):
    world = World(3)
    setattr(world.hosts[thin], direction, 30.0)
    good = [host for host in world.hosts if host.index != thin]
    world.start().until_round(40, good)
    check_agreement(world)

    assert world.kept_share == 1


def test_work_that_a_fork_merges_twice_is_in_the_warnings_once():
    world = steady(3)
    lone = world.hosts[2]
    apart(world, [lone], 1)
    world.network.heal()
    world.until_round(world.hosts[0].tip.round + 2)

    listed = [id_ for part in lone.view.setbacks.recent for id_ in part.candidates]
    heads = [signed for signed in world.referee.heads.values() if signed.candidates]
    merged = [each.candidate.id for signed in heads for each in signed.candidates]
    assert len(listed) == len(set(listed))
    assert any(merged.count(id_) > 1 for id_ in listed)


# Partitions


@pytest.mark.parametrize("rounds", [3, 12, 150])
def test_both_sides_of_a_partition_are_in_the_next_heads(rounds):
    world = steady(5)
    two = world.hosts[:2]
    three = apart(world, two, rounds)
    cuts = [cut for host in world.hosts for cut in host.cuts]
    heavier = three[0].tip
    world.network.heal()
    world.until_round(heavier.round + 3)

    assert heavier.id in {signed.head.id for signed in chain(two[0])}
    kept, total = world.referee.kept(two[0].tip, cuts)
    assert kept == total


def test_a_join_weighs_each_side_by_the_work_that_only_it_has():
    world = steady(4)
    lone = world.hosts[0]
    rest = apart(world, [lone], 20)
    world.network.heal()
    world.until(lambda: rest[0].tip.joins, "join")

    (join,) = rest[0].tip.joins
    ours, theirs = (
        {each.candidate for signed in world.referee.chain(head) for each in signed.candidates}
        for head in (rest[0].tip, world.referee.heads[join.head].head)
    )
    assert join.work == sum(each.work for each in theirs - ours) > 15_000
    assert join.own_work == sum(each.work for each in ours - theirs) > 45_000


def test_three_sides_are_all_joined():
    world = steady(6)
    world.network.cut(world.hosts[:2], world.hosts[2:])
    apart(world, world.hosts[2:4], 10)
    world.network.heal()
    check_agreement(world)

    assert world.kept_share == 1


def test_a_displaced_tip_outlives_a_restart_before_it_is_joined():
    world = steady(3)
    lone = world.hosts[0]
    apart(world, [lone], 10)
    world.network.heal()
    world.until(lambda: lone.view.displaced, "displaced tip")
    lone.crash()
    world.run(100)
    assert kept_share(world, [lone]) < 0.5
    lone.start()
    check_agreement(world)

    assert world.kept_share == 1


def test_a_branch_with_a_revoked_author_is_not_joined_and_the_reason_is_named():
    world = steady(5)
    owner, (honest, revoked) = world.hosts[0], world.hosts[3:]
    apart(world, [honest, revoked], 8)
    revoked.crash()
    owner.amend(revoke_peer=revoked.peer_id)
    world.network.heal()
    world.until_round(owner.tip.round + 5)

    assert [reason for _, reason in honest.not_joined] == ["revoked_branch"]
    assert "cannot be joined (revoked_branch)" in warnings(honest)
    assert not any(signed.branches for signed in chain(owner))


def test_a_branch_from_before_a_rollback_is_not_joined():
    world = steady(4)
    owner = world.hosts[0]
    rest = apart(world, [owner], 4)
    owner.amend(back_to=chain(owner)[-2])
    world.network.heal()
    world.until_round(owner.tip.round + 5)

    assert rest[0].tip.epoch == 1
    assert not any(signed.branches for signed in chain(rest[0]))
    assert rest[0].view.setbacks.last_loss == "old_epoch"


# Ends


@pytest.mark.parametrize(("protocol", "keeps_all"), [(1, False), (2, True)])
def test_a_laptop_that_reaches_the_end_alone_displaces_nobody(protocol, keeps_all):
    world = World(3, protocol=protocol, count=30)
    *fast, laptop = world.hosts
    laptop.speed, laptop.clock_rate = laptop.speed / 20, 2
    world.start().until_round(3)
    world.network.cut([laptop], fast)
    world.until(lambda: laptop.view.state == "finished", "end")
    assert fast[0].tip.round < 25
    world.network.heal()
    check_agreement(world)

    assert (world.kept_share == 1) if keeps_all else (world.kept_share < 0.25)


def test_a_run_that_ends_without_an_author_names_it_and_takes_its_work_when_it_returns():
    world = steady(3, count=12)
    owner, away = world.hosts[0], world.hosts[2]
    apart(world, [away], 9)
    world.until(lambda: all(host.view.state == "finished" for host in world.hosts), "end")
    assert [each.author for each in absent_authors(owner.view, owner.peer_id)] == [away.peer_id]

    world.network.heal()
    check_agreement(world)
    assert (owner.tip.round, world.kept_share) == (12, 1)
    assert not absent_authors(owner.view, owner.peer_id)


@pytest.mark.parametrize("then", ["stays", "crash"])
def test_a_node_that_is_done_counts_towards_min_peers(then):
    world = steady(2, min_peers=2)
    long, short = world.hosts
    short.run_out_of_steps()
    world.until_round(6)
    if then == "crash":
        short.crash()
    world.until_round(16)

    assert authors(long.ledger.signed_tip) == {long.peer_id}
    assert {cut.id for cut in short.cuts + long.cuts[:-1]} <= merged(long)


def test_a_node_that_only_dies_does_not():
    world = steady(2, min_peers=2)
    world.hosts[1].crash()
    world.run(300)

    assert (world.hosts[0].tip.round, world.hosts[0].view.state) == (3, "waiting_for_peers")


# Amendments


@pytest.mark.parametrize("seed", range(4))
def test_rival_amendments_have_one_winner_and_cost_no_work(seed):
    world = steady(4, seed=seed)
    one, other = world.hosts[0], world.hosts[3]
    apart(world, world.hosts[:2], 1)
    one.amend(count=20)
    other.amend(count=24)
    world.until_round(10)
    world.network.heal()
    check_agreement(world)

    (overruled,) = one.view.overruled
    assert {one.tip.round, overruled.count} == {20, 24}
    assert world.kept_share == 1
