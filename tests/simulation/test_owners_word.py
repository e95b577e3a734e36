"""A new learning rate, and finishing a run early. A window is 10 s of virtual time."""

import pytest

from p2pd.rounds import actions
from tests.simulation.stories import authors, chain, merged, steady
from tests.simulation.world import World


def until_finished(world, hosts=None):
    hosts = hosts or world.hosts
    world.until(lambda: {host.view.state for host in hosts} == {"finished"}, "the end")
    world.until_agreed(hosts)


@pytest.mark.parametrize("into_round_s", [1, 9.9, 10.1])
def test_every_learner_takes_a_new_rate_from_the_same_head(into_round_s):
    world = steady(4)
    world.network.loss = 0.2
    told = {host: {} for host in world.hosts}
    for host in world.hosts:

        def witness(action, host=host, real=host.witness):
            if isinstance(action, actions.LearnerOrders):
                told[host].setdefault(action.tip.id, set()).add(action.learning_rate)
            real(action)

        host.witness = witness
    world.run(world.hosts[0].adoptions[-1][0] + into_round_s - world.now)
    world.hosts[0].amend(learning_rate=1e-4)
    world.until_round(9)

    heads = [signed.head for signed in chain(world.hosts[0])]
    rates = {head.id: {1e-4 if head.amendments else None} for head in heads}
    for host in world.hosts:
        on_chain = {id_: rate for id_, rate in told[host].items() if id_ in rates}
        assert all(rates[id_] == rate for id_, rate in on_chain.items())
        assert set().union(*on_chain.values()) == {None, 1e-4}


@pytest.mark.parametrize("into_round_s", [2, 6, 9.9])
def test_finishing_keeps_the_work_in_hand_and_does_not_wait_for_the_window(into_round_s):
    world = steady(4)
    owner = world.hosts[0]
    world.run(owner.adoptions[-1][0] + into_round_s - world.now)
    before, asked_at = owner.tip, world.now
    owner.amend(finish="next_head")
    until_finished(world)

    assert owner.tip.round - before.round in (1, 2)
    assert owner.adoptions[-1][0] - asked_at < 4
    assert len(authors(chain(owner)[before.round + 1])) == 4
    assert {cut.id for host in world.hosts for cut in host.cuts if cut.start.round <= before.round} <= merged(
        owner
    )


def test_a_learner_that_attaches_after_the_word_to_finish_cuts_at_once():
    world = World(1)
    owner = world.hosts[0]
    owner.trains = False
    world.start().run(1)
    owner.amend(finish="next_head")
    owner.trains = True
    owner.runtime.after(0, owner.attach)

    assert world.until(lambda: owner.tip.round == 1, "the last head") < 4


def test_a_run_that_waits_for_peers_can_be_finished_and_a_new_budget_brings_its_rules_back():
    world = World(3, min_peers=3)
    present = world.hosts[:2]
    world.start(present).run(30)
    present[0].amend(finish="next_head")
    until_finished(world, present)
    assert (present[1].tip.round, len(authors(chain(present[1])[-1]))) == (1, 2)

    present[0].amend(count=5)
    world.run(5)
    assert (present[1].view.run_is_over, present[1].view.rules.min_peers) == (False, 3)


def test_a_run_in_which_nobody_trains_ends_on_its_tip():
    world = steady(3)
    for host in world.hosts:
        host.pause()
    world.run(30)
    round_ = world.hosts[0].tip.round
    world.hosts[0].amend(finish="tip")
    until_finished(world)
    assert {host.tip.round for host in world.hosts} == {round_}
