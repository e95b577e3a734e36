"""Striped rounds. Replay a failing seed with `python -m tests.simulation SEED --stripes`."""

from collections import Counter
from statistics import mean

import pytest

from p2pd.daemon.operator.warnings import about_stripes
from p2pd.rounds.actions import DownloadJob, FetchJob
from p2pd.rounds.agreement import Agreement
from p2pd.rounds.messages import Records
from p2pd.rounds.pool import KEPT_COUNTED
from p2pd.rounds.reductions import outvoted
from p2pd.rounds.striping import Striping
from tests.simulation import reducers, scale
from tests.simulation.chaos import check_agreement, play_striped
from tests.simulation.stories import authors, chain, next_proposer, round_times_s
from tests.simulation.world import World

pytestmark = pytest.mark.slow

WINDOW_S = 10.0


def crowd(size=6, above=3, **settings):
    return World(size, window=WINDOW_S, values=1 << 20, merge={"stripe_above": above}, **settings)


def steady(size=6, **settings):
    world = crowd(size, **settings).start()
    world.until_round(3)
    assert world.hosts[0].tip.stripes
    return world


def seats(host):
    return Counter(host.world.by_id[id_] for stripe in host.tip.stripes for id_ in stripe.reducers)


def a_reducer(world):
    """One that is neither the owner, through which the tests look, nor the next proposer."""
    return next(host for host in seats(world.hosts[0]) if host not in (world.hosts[0], next_proposer(world)))


def longer_rounds_s(host, first, last):
    return [took_s for took_s in round_times_s(host, first, last) if took_s > 1.25 * WINDOW_S]


def assert_all_work_is_kept(world):
    check_agreement(world)
    assert world.kept_share == 1


def test_a_run_changes_to_stripes_and_back_as_trainers_come_and_go():
    world = crowd(10, above=8, shape="mesh")
    owner, late = world.hosts[0], world.hosts[8:]
    world.start(world.hosts[:8]).until_round(3)
    world.start(late).until_round(7)
    for host in late:
        host.stop()
    world.until_round(12)

    kinds = [(len(authors(signed)), bool(signed.head.stripes)) for signed in chain(owner)]
    assert (kinds[1:4], kinds[7], kinds[-1]) == ([(8, False)] * 3, (10, True), (8, False))
    kept, cut = world.referee.kept(owner.tip, [each for host in late for each in host.cuts])
    assert kept == cut


@pytest.mark.parametrize("size", [2, 8])
def test_a_small_swarm_takes_as_long_as_one_that_may_not_stripe(size):
    def times(above):
        world = crowd(size, above=above).start()
        world.until_round(4)
        return [at for at, _ in world.hosts[0].adoptions]

    assert times(8) == pytest.approx(times(None), rel=0.01)


def test_a_crowd_that_starts_at_once_has_one_proposer(monkeypatch):
    tries, job_for = Counter(), Striping.job_for
    monkeypatch.setattr(
        Striping, "job_for", lambda own, *rest: tries.update([id(own)]) or job_for(own, *rest)
    )
    world = crowd(16, above=1, shape="line")
    for host in world.hosts:
        host.transfer_s = host.step_s = 0.01
    world.network.delay_s = 0.05
    first = world.hosts[0].ledger.signed_tip
    for host in world.hosts:
        host.artifacts.add(*first.head.artifacts)
        host.ledger.adopt(first)
    world.start().until_round(1)

    assert (len(tries), len(authors(world.hosts[0].ledger.signed_tip))) == (1, 16)


def test_no_node_pulls_another_nodes_candidate():
    world = steady()
    world.until_round(8)

    for host in world.hosts:
        held = (each.candidate for each in host.ledger.by_id.values() if each.candidate.start.round > 1)
        assert {candidate.author for candidate in held} == {host.peer_id}
    assert not longer_rounds_s(world.hosts[0], 3, 8)


def test_seats_follow_capacity_and_a_hub_has_some():
    world = crowd(9)
    hub, thin, relayed = world.hosts[1:4]
    hub.trains = False
    hub.bandwidth, thin.bandwidth, relayed.bandwidth = 10 * hub.bandwidth, thin.bandwidth // 10, 0
    world.start().until_round(4)

    loads = seats(world.hosts[0])
    assert loads[thin] == loads[relayed] == 0
    assert loads[hub] == len(world.hosts[0].tip.stripes) > max(loads[host] for host in world.hosts[4:])


@pytest.mark.parametrize("fault", reducers.FAULTS)
def test_a_faulty_node_delays_one_round_by_a_bounded_time(fault):
    world = steady()
    owner, faulty = world.hosts[0], a_reducer(world)
    faulty.on_stripe_message = fault
    world.until_round(10, [owner])

    longer = longer_rounds_s(owner, 4, 10)
    assert len(longer) <= 1 and sum(longer) < 3 * WINDOW_S
    assert all(signed.head.stripes and len(authors(signed)) >= 5 for signed in chain(owner)[4:])
    assert faulty not in seats(owner)


def test_if_all_reducers_work_for_ever_a_small_swarm_soon_pulls_whole_candidates():
    world = steady(4)
    for host in world.hosts:
        host.on_stripe_message = reducers.works_for_ever

    world.until(lambda: all(host.tip.round > 3 for host in world.hosts), "head", within_s=14 * WINDOW_S)
    assert not world.hosts[0].tip.stripes


def test_a_wrong_reducer_is_named_by_every_node_from_the_heads_own_records():
    world = steady()
    wrong = a_reducer(world)
    wrong.reduces_wrongly = True
    world.until_round(8)

    assert [list(outvoted(signed)) for signed in chain(wrong)[3:6]] == [[], [wrong.peer_id], []]
    assert all(host.refusals == [(wrong.peer_id, "wrong_reduction")] for host in world.hosts)
    assert_all_work_is_kept(world)


def test_believing_one_reducer_is_caught(monkeypatch):
    votes = Agreement._votes
    monkeypatch.setattr(Agreement, "_votes", lambda *arguments: 2 * votes(*arguments)[:1])
    world = crowd()
    for host in world.hosts:
        host.reduces_wrongly = True

    with pytest.raises(AssertionError, match="a wrong merge was adopted"):
        world.start().until_round(3)


def test_if_no_two_reducers_agree_the_run_goes_on_with_whole_candidates_and_a_warning():
    world = steady()
    assert about_stripes(world.hosts[0].view, 3) == []
    for host in world.hosts:
        host.reduces_wrongly = True
    world.until_round(6)

    assert not any(signed.head.stripes for signed in chain(world.hosts[0])[4:])
    assert "Striped rounds keep failing" in about_stripes(world.hosts[0].view, 3)[0]
    assert about_stripes(world.hosts[0].view, 6) == []
    assert_all_work_is_kept(world)


def test_a_head_that_lacks_a_reducers_word_is_refused():
    world = steady()
    proposer = next_proposer(world)
    proposer.announce_head = lambda host, signed: world.network.gossip(
        host, Records(heads=(signed.replace(reductions=signed.reductions[1:]),))
    )
    world.until_round(5)

    others = [host for host in world.hosts if host is not proposer]
    assert all(host.refusals == [(proposer.peer_id, "bad_reductions")] for host in others)


@pytest.mark.parametrize("reason", ["not_finite", "two_slicings"])
def test_one_bad_slice_removes_its_candidate_on_every_node(reason):
    world = steady(shape="line")
    faulty = a_reducer(world)
    faulty.sends_nan = reason == "not_finite"
    faulty.on_stripe_message = reducers.slices_differently_for_some if reason == "two_slicings" else None
    world.until_round(4)
    faulty.sends_nan, faulty.on_stripe_message = False, None
    world.until_round(7)

    assert [len(authors(signed)) for signed in chain(faulty)[3:]] == [6, 5, 6, 6, 6]
    assert all(host.refusals == [(faulty.peer_id, reason)] for host in world.hosts)
    assert [each.start.round for each in faulty.lost] == [3]


def test_an_outlier_is_left_out_and_its_author_learns_why():
    world = steady(shape="line")
    faulty = a_reducer(world)
    faulty.norm_times = 1000
    world.until_round(4)

    assert faulty.peer_id not in authors(faulty.ledger.signed_tip)
    assert faulty.view.setbacks.last_loss == "norm_outlier"


@pytest.mark.parametrize("after_s", [0.3, 0.6])
def test_a_tenth_killed_in_mid_round_costs_one_longer_round(after_s):
    world = steady(20, above=8, shape="mesh")
    owner, killed = world.hosts[0], {a_reducer(world), next_proposer(world)} - {world.hosts[0]}
    world.run(owner.adoptions[-1][0] + WINDOW_S + after_s - world.now)
    for host in killed:
        host.crash()
    world.until_round(7)

    survivors = [host for host in world.hosts if host not in killed]
    assert len({host.tip.weights.id for host in survivors}) == 1
    assert len(longer_rounds_s(owner, 4, 7)) <= 1
    kept, cut = world.referee.kept(owner.tip, [each for host in survivors for each in host.cuts])
    assert kept == cut


def test_a_thin_uplinks_work_counts_late_and_holds_nobody_up_for_long():
    world = crowd()
    thin = world.hosts[5]
    thin.up_s, thin.bandwidth = WINDOW_S / 2, 0
    world.start().until_round(20)

    assert max(round_times_s(world.hosts[0], 3, 20)) < 2.5 * WINDOW_S
    assert thin.view.setbacks.late_work > 0
    assert_all_work_is_kept(world)


def most_queued_s(world, host, windows):
    queued = []
    for _ in range(windows):
        world.run(WINDOW_S)
        queued.append(max(host.up_free_at, host.down_free_at) - world.now)
    return max(queued)


def test_reducers_ask_a_slow_author_for_no_more_while_its_last_slices_are_on_their_way():
    world = steady()
    thin = world.hosts[5]
    thin.up_s, thin.bandwidth = 6 * WINDOW_S, 0

    assert most_queued_s(world, thin, 60) < 3 * thin.up_s


def test_a_reducer_whose_line_cannot_keep_up_takes_no_tasks_for_further_heads():
    world = steady(8, above=1, shape="star")
    hub = world.hosts[0]
    hub.down_s, hub.trains = 6 * WINDOW_S, False
    hub.detach()
    for first in (1, 3, 5):  # each pair goes its own way, and has only the hub for a spare
        world.network.cut(world.hosts[first : first + 2], world.hosts[first + 2 :])

    assert most_queued_s(world, hub, 40) < 18 * hub.down_s


def test_a_node_that_is_getting_a_head_pulls_no_whole_candidates():
    world = steady()
    thin, done = world.hosts[5], []
    thin.down_s, thin.bandwidth = 6 * WINDOW_S, 0
    thin.witness = lambda action, witness=thin.witness: done.append(type(action)) or witness(action)
    world.run(20 * WINDOW_S)

    assert DownloadJob in done and FetchJob not in done


def test_striped_branches_are_joined_and_a_rollback_holds():
    world = steady(8)
    owner = world.hosts[0]
    world.network.cut(world.hosts[:4], world.hosts[4:])
    world.until_round(12)
    world.network.heal()
    world.until(lambda: any(signed.branches and signed.head.stripes for signed in chain(owner)), "a join")
    owner.amend(back_to=owner.ledger.signed_tip)
    world.until_round(owner.tip.round + 3)

    assert all(host.tip.epoch == 1 and host.tip.stripes for host in world.hosts)


def test_a_node_that_was_away_catches_up():
    world = steady()
    for rounds in (2, 10):  # by replay, and by a download
        world.hosts[5].crash()
        world.until_round(world.hosts[0].tip.round + rounds)
        world.hosts[5].start()
        world.until_round(world.hosts[0].tip.round + 3)
        assert len(authors(world.hosts[5].ledger.signed_tip)) == 6


def test_work_that_comes_after_the_last_head_goes_into_it():
    world = crowd(count=4)
    world.start().until_round(3)
    world.hosts[5].step_s = 3 * WINDOW_S
    world.until(lambda: len(world.hosts[5].cuts) == 4, "the late cut")
    assert_all_work_is_kept(world)

    last = [head for _, head in world.hosts[0].adoptions if head.round == 4]
    assert [len(head.contributions) for head in last] == [5, 6] and last[-1].stripes


def test_a_last_head_takes_late_work_however_often_it_was_made_anew():
    world = crowd(9, count=3)
    world.start().until_round(2)
    for place, host in enumerate(world.hosts[4:]):
        host.step_s = 4 * (1 + place) * WINDOW_S
    world.until(lambda: all(len(host.cuts) >= 3 for host in world.hosts), "the late cuts")
    assert_all_work_is_kept(world)

    assert sum(head.round == 3 for _, head in world.hosts[0].adoptions) > KEPT_COUNTED + 1
    for candidate in (signed.candidate for signed in world.hosts[0].ledger.signed_tip.candidates):
        assert world.by_id[candidate.author].artifacts.has(candidate.delta.id), "it could not be sliced again"


def test_a_striped_last_head_joins_a_branch_though_one_of_its_own_authors_has_gone():
    world = crowd(8, above=2, count=5)
    world.start().until_round(3)
    world.network.cut(world.hosts[:5], world.hosts[5:])
    world.until_round(5)
    world.hosts[4].crash()
    world.network.heal()
    cuts = [cut for host in world.hosts[5:] for cut in host.cuts if host.tip.has_counted(cut)]

    world.until(lambda: all(map(world.hosts[0].tip.has_counted, cuts)), "join")
    assert world.hosts[0].tip.stripes and world.hosts[0].tip.joins


def test_a_run_stays_finished_while_late_work_cannot_join_for_want_of_an_author():
    world = crowd(count=4)
    owner, gone, late = world.hosts[0], world.hosts[4], world.hosts[5]
    world.start().until_round(3)
    late.step_s = 30 * WINDOW_S
    world.until_round(4)
    gone.crash()
    world.until(lambda: len(late.cuts) == 4, "the late cut")
    world.run(10 * WINDOW_S)

    for _ in range(1000):
        world.run(WINDOW_S / 50)
        assert owner.machine.state == "finished"
    assert late.view.open_work == late.cuts[-1].work
    gone.start()
    assert_all_work_is_kept(world)


def test_a_nodes_bytes_stay_flat_as_the_swarm_grows():
    def second_round(size, **settings):
        world = scale.metered(size, **settings).start()
        return [scale.next_round(world) for _ in range(2)][-1]

    small, large, whole = second_round(10), second_round(30), second_round(10, stripe_above=None)

    assert (small.authors, large.authors) == (10, 30)
    assert large.mean_bytes < 1.25 * small.mean_bytes < 0.7 * whole.mean_bytes
    assert large.most_bytes < 3 * large.mean_bytes


@pytest.mark.parametrize("seeds", [3, pytest.param(30, marks=pytest.mark.long)])
def test_seeds_with_faulty_reducers_keep_every_promise(seeds):
    worlds = [play_striped(seed) for seed in range(seeds)]

    heads = [signed.head for world in worlds for signed in world.referee.heads.values()]
    assert any(head.stripes for head in heads)
    assert mean(world.kept_share for world in worlds) > 0.98


@pytest.mark.long
@pytest.mark.parametrize("seed", [1545, 3001, 4587, 7787, 8523])
def test_sides_meet_over_a_line_that_takes_longer_than_a_window_for_one_candidate(seed):
    assert play_striped(seed).kept_share > 0.99
