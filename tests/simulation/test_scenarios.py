"""Stories that show the round protocol's rules, one each. A window is 10 s of virtual time."""

import pickle

import pytest

from p2pd.core.holds import Holds
from p2pd.rounds.weighing import MAX_BACKLOG, NORM_CAP, WORK_CAP
from tests.simulation import proposers, records
from tests.simulation.network import Port
from tests.simulation.stories import authors, chain, merged, next_proposer, round_times_s, steady
from tests.simulation.world import World


def test_a_calm_swarm_merges_all_work_and_never_forks():
    world = World(8, count=20).start()
    world.until_round(20)

    assert len(world.referee.heads) == 21
    assert {cut.id for host in world.hosts for cut in host.cuts} == merged(world.hosts[0])
    assert max(round_times_s(world.hosts[0], 2, 20)) < 11


def test_with_a_third_of_all_messages_lost_every_candidate_still_counts():
    world = World(6)
    world.network.loss = 0.33
    world.start().until_round(22)

    assert {c.id for host in world.hosts for c in host.cuts if c.start.round < 18} <= merged(world.hosts[0])


@pytest.mark.parametrize("fault", ["crash", "freeze"])
@pytest.mark.parametrize("role", ["proposer", "other"])
@pytest.mark.parametrize("into_round_s", [1, 9.9, 10.3])
def test_a_lost_peer_delays_one_round_by_the_grace_period_and_one_takeover(fault, role, into_round_s):
    world = steady(5)
    usual_s = max(round_times_s(world.hosts[0], 2, 3))
    proposer = next_proposer(world)
    victim = proposer if role == "proposer" else next(h for h in world.hosts if h is not proposer)
    witness = next(host for host in world.hosts if host is not victim)
    world.run(witness.adoptions[-1][0] + into_round_s - world.now)
    getattr(victim, fault)()
    world.until_round(10)

    timeouts = witness.view
    *others_s, slowest_s = sorted(round_times_s(witness, 4, 10))
    assert slowest_s <= usual_s + timeouts.grace_s + timeouts.takeover_s
    assert max(others_s) <= usual_s + 0.5


@pytest.mark.parametrize("role", ["proposer", "other"])
@pytest.mark.parametrize("into_round_s", [1, 6, 9.9])
def test_a_peer_that_is_stopped_hands_over_its_work_and_delays_nobody(role, into_round_s):
    world = steady(5)
    usual_s = max(round_times_s(world.hosts[0], 2, 3))
    proposer = next_proposer(world)
    leaver = proposer if role == "proposer" else next(h for h in world.hosts if h is not proposer)
    witness = next(host for host in world.hosts if host is not leaver)
    world.run(witness.adoptions[-1][0] + into_round_s - world.now)
    leaver.stop()
    world.until_round(8)

    assert leaver.cuts[-1].last
    assert {cut.id for cut in leaver.cuts} <= merged(witness)
    assert max(round_times_s(witness, 4, 8)) <= usual_s + 0.5


@pytest.mark.parametrize("fault", proposers.FAULTS)
def test_a_faulty_proposer_stops_nobody(fault):
    world = steady(5)
    proposer = next_proposer(world)
    proposer.announce_head = fault
    others = [host for host in world.hosts if host is not proposer]
    world.until_round(7, others)
    world.until_agreed(others)

    assert proposer.announce_head is None
    assert {c.id for host in others for c in host.cuts if c.start.round <= 4} <= merged(others[0])
    reasons = {
        proposers.announces_wrong_bytes: "wrong_merge",
        proposers.announces_inflated_work: "wrong_weighing",
    }
    assert others[0].refusals == ([(proposer.peer_id, reasons[fault])] if fault in reasons else [])


def test_both_sides_of_a_partition_train_and_the_lighter_adopts_the_heavier():
    world = steady(5)
    two, three = world.hosts[:2], world.hosts[2:]
    world.network.cut(two, three)
    world.until_round(10)
    lighter, heavier = two[0].tip, three[0].tip
    world.network.heal()

    assert world.until_agreed() < 2 * world.window_s
    on_chain = {signed.head.id for signed in chain(two[0])}
    assert heavier.id in on_chain
    assert lighter.id not in on_chain


def test_work_that_protocol_1_can_no_longer_merge_is_reported_as_lost():
    world = steady(3, protocol=1)
    lone, rest = world.hosts[0], world.hosts[1:]
    world.network.cut([lone], rest)
    world.until_round(5)
    world.network.heal()
    world.until_round(12)

    unmerged = {cut.id for cut in lone.cuts if cut.start.round < 8} - merged(lone)
    assert {candidate.id for candidate in lone.lost} == unmerged
    assert not rest[0].lost


def test_a_late_candidate_joins_the_next_round_at_half_weight():
    world = steady(3)
    slow = next(host for host in world.hosts if host is not next_proposer(world))
    world.run(5)
    slow.freeze()
    world.until_round(4)
    slow.thaw()
    world.until_round(6)

    late = next(cut for cut in slow.cuts if cut.start.round == 3)
    (part,) = (part for part in chain(slow)[5].head.contributions if late.id in part.candidates)
    assert part.weight == part.work / 2 == late.work / 2


def test_without_enough_peers_a_node_cuts_again_then_pauses_and_loses_nothing():
    world = World(2, min_peers=2)
    first, second = world.hosts
    first.start()
    world.run(300)

    assert first.view.state == "waiting_for_peers"
    assert len(first.cuts) == MAX_BACKLOG
    second.start()
    world.until_round(1)
    (part,) = (part for part in first.tip.contributions if part.author == first.peer_id)
    assert part.candidates == tuple(cut.id for cut in first.cuts[:MAX_BACKLOG])


def test_a_joiner_catches_up_although_a_download_takes_many_rounds(monkeypatch):
    world = World(4)
    *old, joiner = world.hosts
    world.start(old).until_round(20, old)
    fetch, weights = Port.fetch, old[0].tip.weights

    async def slow_head(port, ref, **options):
        if ref == weights:
            await joiner.runtime.sleep(8 * world.window_s)
        return await fetch(port, ref, **options)

    monkeypatch.setattr(Port, "fetch", slow_head)
    joiner.start()
    world.until(lambda: joiner.peer_id in authors(old[0].ledger.signed_tip), "work of the joiner's")

    assert [head.round for _, head in joiner.adoptions][:9] == list(range(20, 29))
    assert not joiner.lost


def test_a_head_whose_bytes_cannot_be_had_stops_nobody():
    world = steady(4)
    heard, deaf = world.hosts[:2], world.hosts[2:]
    for host in deaf:
        host.speed *= 5
    world.network.cut(heard, deaf, both_ways=False)
    world.until_round(12)

    assert authors(heard[0].ledger.signed_tip) == {host.peer_id for host in heard}


@pytest.mark.slow
def test_a_node_follows_a_lighter_side_while_a_heavier_one_cannot_hear_it():
    world = World(3, window=1.0)
    heavy, light, late = world.hosts
    heavy.speed, late.trains = 100 * heavy.speed, False
    world.start([heavy, light]).until_round(2)
    world.network.cut([heavy], [light])
    world.network.cut([late], [heavy], both_ways=False)
    world.until_round(20)
    world.network.cut([light], [late], both_ways=False)
    late.start()
    world.run(5)
    world.network.blocked.remove((light, late))

    world.until(lambda: late.tip and late.tip.id == light.tip.id, "lighter head", within_s=60)


@pytest.mark.slow
def test_a_node_that_hears_everyone_and_reaches_nobody_goes_on_alone():
    world = steady(8)
    mute, others = world.hosts[0], world.hosts[1:]
    world.network.cut([mute], others, both_ways=False)
    world.until_round(30, others)
    before = mute.tip.round
    world.run(10 * world.window_s)

    assert mute.tip.round >= before + 7
    world.network.heal()
    assert world.until_agreed() < 2 * world.window_s


def test_a_mute_node_does_not_wait_for_the_last_head_from_each_neighbour_in_turn():
    world = steady(8, count=4)
    mute, others = world.hosts[0], world.hosts[1:]
    world.network.cut([mute], others, both_ways=False)
    world.until_round(4, others)

    assert world.until(lambda: mute.tip.round == 4, "head of its own") < 5 * world.window_s


def test_a_freeze_during_a_merge_is_not_taken_for_a_slow_merge():
    world = World(1)
    (host,) = world.hosts
    host.merge_s = 2.0
    world.start().until_round(3)
    usual_s = host.view.takeover_s
    world.run(world.window_s + 1)
    host.freeze()
    world.run(3600)
    host.thaw()
    world.until_round(4)

    assert usual_s < host.view.takeover_s < 10 * world.window_s


def test_a_node_that_merges_differently_reports_diverged_and_spoils_nothing():
    world = steady(4)
    odd, sound = world.hosts[3], world.hosts[:3]
    odd.merge = records.wrong_merge
    world.referee.faulty.add(odd)
    world.until(lambda: odd.view.state == "diverged", "warning")
    world.until_round(12, sound)

    assert "its candidates merge to" in odd.view.diverged
    assert {host.view.state for host in sound} == {"training"}


def test_a_run_that_ended_on_one_side_of_a_fork_stays_over():
    world = steady(4, protocol=1, count=8)
    light, heavy = world.hosts[:1], world.hosts[1:]
    world.network.cut(light, heavy)
    world.until_round(6, heavy)
    for host in heavy:
        host.freeze()
    world.until_round(8, light)
    last = light[0].tip
    assert last.work < heavy[0].tip.work

    world.network.heal()
    for host in heavy:
        host.thaw()
    world.until(lambda: all(host.view.state == "finished" for host in world.hosts), "end")
    assert {host.tip.id for host in world.hosts} == {last.id}


def test_a_rollback_reaches_a_node_that_was_down_and_drops_the_momentum():
    world = steady(4)
    owner, absent = world.hosts[0], world.hosts[3]
    world.until_round(6)
    absent.crash()
    target = chain(owner)[4]
    owner.amend(back_to=target)
    world.run(12)
    absent.start()
    world.until_round(9)

    assert absent.peer_id in authors(owner.ledger.signed_tip)
    opener = chain(absent)[0].head
    assert (opener.round, opener.weights, opener.momentum) == (4, target.head.weights, None)


def test_raising_the_count_restarts_a_finished_run():
    world = steady(3, count=3)
    world.until(lambda: not any(host.learner for host in world.hosts), "end")
    world.hosts[0].amend(count=5)
    world.until_round(5)

    assert authors(world.hosts[0].ledger.signed_tip) == set(world.by_id)


def test_a_restart_does_not_reopen_a_revoked_peers_candidates():
    world = World(2, min_peers=3).start()
    owner, revoked = world.hosts
    world.run(15)
    owner.amend(revoke_peer=revoked.peer_id, min_peers=1)
    for host in world.hosts:
        host.crash()
    owner.start()
    world.until_round(1)

    assert revoked.cuts[0].id in owner.ledger.by_id
    assert authors(owner.ledger.signed_tip) == {owner.peer_id}


def test_a_revoked_peer_counts_no_more_and_its_past_stays():
    world = steady(4)
    owner, revoked = world.hosts[0], world.hosts[3]
    owner.amend(revoke_peer=revoked.peer_id)
    world.until_round(8, world.hosts[:3])

    assert [revoked.peer_id in authors(signed) for signed in chain(owner)[1:9]] == [True] * 3 + [False] * 5


@pytest.mark.parametrize(
    ("fault", "value", "reason"),
    [
        ("sends_nan", True, "not_finite"),
        ("norm_times", 1000, "norm_outlier"),
        ("work_times", 1000, "work_outlier"),
    ],
)
def test_two_harmful_peers_of_seven_are_left_out_told_why_and_quarantined(fault, value, reason):
    world = steady(7)
    sound, harmful = world.hosts[:5], world.hosts[5:]
    for host in harmful:
        setattr(host, fault, value)
    world.until_round(12, sound)

    for signed in chain(sound[0])[4:]:
        assert authors(signed) == {host.peer_id for host in sound}
    for host in harmful:
        assert (host.peer_id, reason) in sound[0].refusals
        assert sound[0].view.faults[host.peer_id].quarantined(sound[0].view.now)
        assert host.view.statuses[sound[0].peer_id].notice.reason == reason
    assert max(round_times_s(sound[0], 8, 12)) < 11


def test_a_peer_that_mends_its_ways_counts_again_after_its_quarantine():
    world = steady(4)
    owner, peer = world.hosts[0], world.hosts[3]
    peer.norm_times = 1000
    world.until(lambda: owner.view.faults[peer.peer_id].quarantined(owner.view.now), "quarantine")
    peer.norm_times = 1
    world.until_round(owner.tip.round + 20)

    assert peer.peer_id in authors(owner.ledger.signed_tip)


def test_moderate_excess_is_capped_and_not_refused():
    world = steady(5, protocol=1)
    greedy = world.hosts[4]
    greedy.work_times, greedy.norm_times = 50, 50
    world.until_round(5)

    parts = {part.author: part for part in world.hosts[0].tip.contributions}
    part = parts.pop(greedy.peer_id)
    assert part.work <= WORK_CAP * max(other.work for other in parts.values())
    assert part.scale == pytest.approx(NORM_CAP / 50, rel=0.1)
    assert not world.hosts[0].refusals


@pytest.mark.parametrize("size", [2, 3, 7])
def test_an_honest_peer_ten_times_faster_is_never_refused(size):
    world = World(size, count=15)
    fast = world.hosts[-1]
    fast.speed *= 10
    world.start().until_round(15)

    assert not any(host.refusals for host in world.hosts)
    assert {cut.id for cut in fast.cuts} <= merged(fast)
    parts = [part for signed in chain(fast) for part in signed.head.contributions]
    assert sum(p.work for p in parts if p.author == fast.peer_id) > 0.95 * sum(c.work for c in fast.cuts)


def test_nodes_without_a_learner_relay_and_never_propose():
    world = World(5, shape="star")
    hub = world.hosts[0]
    hub.trains = False
    world.start().until_round(10)

    assert authors(hub.ledger.signed_tip) == set(world.by_id) - {hub.peer_id}
    assert hub.peer_id not in {signed.proposer for signed in chain(hub)[1:]}


@pytest.mark.slow
def test_memory_and_disk_level_off_under_steady_faults(monkeypatch):
    monkeypatch.setattr(Holds, "__getstate__", lambda holds: (holds._counts, holds._seen))  # all but its lock
    world = World(3, window=1.0)
    world.network.loss = 0.1
    world.hosts[2].sends_nan = True
    world.start()
    host, sizes = world.hosts[0], []
    for round_ in (250, 500):
        world.until_round(round_)
        sizes.append((len(pickle.dumps(host.machine)), len(host.artifacts.ids)))

    assert sizes[1][0] < 1.1 * sizes[0][0]
    assert sizes[1][1] < 1.5 * sizes[0][1]


def test_in_a_calm_swarm_the_others_foresee_what_the_proposer_merges():
    world = World(4)
    for host in world.hosts:
        host.merge_s = 1.0
    world.start().until_round(8)

    heads = {signed.head.parent: signed.head.contributions for signed in chain(world.hosts[0])}
    foreseen = [recipe for host in world.hosts for recipe in host.forecasts]
    assert len(foreseen) >= 3 * 7
    assert all(heads[recipe.parent.id] == recipe.contributions for recipe in foreseen)
    # They merge beside the proposer and not after it, so a round lasts one merge and not two.
    assert max(round_times_s(world.hosts[0], 3, 8)) < world.window_s + 2
