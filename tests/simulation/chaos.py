"""One seed's story: a random swarm, random faults with progress checked among them, then healing."""

import random
from functools import partial

from p2pd.rounds.pool import MAX_PER_AUTHOR
from p2pd.rounds.tree import MAX_KNOWN
from tests.simulation import proposers, reducers
from tests.simulation.world import World


def swarm_size(chance):
    """Most faults show with a few nodes, and a run costs the square of its size."""
    low, high = chance.choices([(2, 5), (6, 8), (9, 16), (17, 64)], [880, 95, 20, 5])[0]
    return chance.randint(low, high)


def play(seed, size=None, protocol=2):
    """Raises `AssertionError` if a promise is broken. Returns the world as it ended, with its `kept_share`.

    Protocol 1 is spared what it is known to stall or split on.
    """
    chance = random.Random(f"swarm {seed}")
    size = size or swarm_size(chance)
    shapes = ["mesh"] if size > 8 else ["full", "full", "mesh", "star", "line"]
    trainers = size - chance.choice([0, 0, 0, size // 3])
    world = World(
        size,
        seed=seed,
        protocol=protocol,
        auto=chance.random() < 0.25 and protocol > 1,
        window=chance.choice([1.0, 2.0, 2.0, 8.0, 8.0, 30.0] if size <= 8 else [2.0, 8.0]),
        shape=chance.choice(shapes),
        count=chance.choice([None, None, chance.randint(3, 12)]),
        min_peers=chance.choice([1, 1, 2, chance.randint(1, min(trainers, 8))]) if trainers > 1 else 1,
    )
    _vary(world, trainers)
    faults = FAULTS
    if protocol > 1:
        _make_unequal(world)
        faults += (_finish_early, _rival_amendments)
    return _live_through(world, chance, faults)


def play_striped(seed, size=None):
    """As `play`, in a family of seeds whose swarms are past the size at which rounds are striped."""
    chance = random.Random(f"stripes {seed}")
    size = size or chance.randint(*chance.choices([(4, 8), (9, 12), (13, 32)], [85, 13, 2])[0])
    trainers = size - chance.choice([0, 0, 0, size // 4])
    above = 8 if trainers > 8 else chance.randint(1, trainers // 2)
    world = World(
        size,
        seed=seed,
        auto=chance.random() < 0.25,
        window=chance.choice([2.0, 8.0, 8.0, 30.0]),
        shape=chance.choice(["mesh"] if size > 8 else ["full", "full", "mesh", "star", "line"]),
        count=chance.choice([None, None, chance.randint(3, 12)]),
        min_peers=chance.choice([1, 1, 2, chance.randint(1, min(trainers, 8))]),
        values=1 << 20,
        merge={"stripe_above": above},
    )
    _vary(world, trainers)
    _make_unequal(world)
    for host in world.hosts:
        host.bandwidth = chance.choices([host.bandwidth, host.bandwidth // 3, 0], [8, 1, 1])[0]
    more = (_finish_early, _rival_amendments, *[_bad_reducers] * 5, *[_wrong_reducer] * 2)
    return _live_through(world, chance, FAULTS + more)


def _live_through(world, chance, faults):
    size = len(world.hosts)
    world.start([host for host in world.hosts if host.index == 0 or chance.random() < 0.85])
    for _ in range(chance.randint(2, 6 if size <= 16 else 3)):
        for _ in range(chance.randint(1, 2)):
            chance.choice(faults)(world)
        if chance.random() < 0.5:
            check_progress(world)
        # Now and then long enough for a fork to outgrow what nodes remember and keep.
        longest = chance.choices([2, 8, 30, 200], [80, 15, 4.7, 0.3])[0] if size <= 8 else 2
        world.run(chance.uniform(0, longest) * world.window_s)
        check_memory(world)
    heal(world)
    check_progress(world)
    check_agreement(world)
    check_memory(world)
    return world


def _vary(world, trainers):
    chance, window_s = world.random, world.window_s
    world.network.delay_s = chance.choice([0.002, 0.02, 0.1])
    for host in chance.sample(world.hosts, len(world.hosts) - trainers):
        host.trains = False
        host.dials_only = host.index % 3 > 0  # also where it is the only way between two others
    alike = chance.random() < 0.25  # then rival heads often tie on work
    for host in world.hosts:
        host.batch = 1000 if alike else 1
        host.speed *= 1 if alike else chance.choice([1, 1, chance.uniform(0.3, 3), 0.05])
        host.clock_rate = chance.choice([1, chance.uniform(0.99, 1.01), chance.uniform(0.8, 1.25)])
        host.step_s = window_s * chance.choice([0.01, 0.05, 0.05, 0.4])
        host.transfer_s = window_s * chance.choice([0.005, 0.02, 0.05, 0.25])
        host.merge_s = window_s * chance.choice([0.002, 0.01, 0.1])
        host.disk_s = window_s * chance.choice([0, 0, 0.001, 0.02])


def _make_unequal(world):
    chance, window_s = world.random, world.window_s
    if chance.random() < 0.3:
        ratio = chance.choice([30, 400, 1000])
        for host in world.hosts:
            host.speed = 1000 / window_s * chance.choice([1, ratio])
    if chance.random() < 0.2:
        chance.choice(world.hosts).step_s = window_s * chance.uniform(1.5, 8)
    if chance.random() < 0.2 and len(world.hosts) <= 8:
        setattr(
            chance.choice(world.hosts), chance.choice(["up_s", "down_s"]), window_s * chance.uniform(0.5, 3)
        )


# The checks


def check_progress(world):
    """Every group that can talk, and has `min_peers` learners, adopts work that is cut from now on."""
    world.run(0)  # so that what was just mended counts
    referee, cuts = world.referee, world.referee.cuts

    def stuck(group):
        if not any(host.tip for host in group):
            return False
        rules = max((host.machine._rules for host in group), key=lambda each: each.seniority)
        idle = [host.machine._paused or (host.learner and host.learner.hung) for host in group]
        learners = sum(host.trains and not is_idle for host, is_idle in zip(group, idle, strict=True))
        done = sum(host.has_said_done for host in group)
        if not learners or learners + done < rules.min_peers:
            return False
        return not all(h.tip and (rules.reached(h.tip) or referee.has_later_work(h.tip, cuts)) for h in group)

    world.until(lambda: not any(map(stuck, world.network.groups())), "progress")


def check_agreement(world):
    """A run with an end gets there. Otherwise learners stop after a while. Then all hold one head."""
    hosts, owner = world.hosts, world.hosts[0]
    world.until(lambda: len({host.machine._rules.last_amendment for host in hosts}) == 1, "one set of rules")
    if count := owner.view.rules.count:
        world.until_round(count)
        world.until(lambda: all(host.machine.state == "finished" for host in hosts), "end")
    cuts = [cut for host in hosts for cut in host.cuts]
    _wait_for_work(world, cuts)
    for host in hosts:
        host.trains = False
        host.runtime.after(0, host.detach)
    world.run(world.window_s / 4)
    world.until_agreed()
    _wait_for_work(world, cuts)
    world.until_agreed()
    kept, total = world.referee.kept(owner.tip, cuts)
    world.kept_share = kept / total if total else 1.0
    assert owner.tip.epoch == len(owner.view.rules.rollbacks), "a rollback was ignored"


def _wait_for_work(world, cuts):
    """For as long as any of it could still be on its way."""
    give_up_at = world.now + (world.patience_s() if world.protocol > 1 else 0)
    while world.now < give_up_at:
        kept, total = world.referee.kept(world.hosts[0].tip, cuts)
        if kept >= 0.9999 * total or not world.referee.could_gain(world.hosts[0].tip, cuts):
            return
        world.run(2 * world.window_s)


def check_memory(world):
    most = len(world.hosts) * MAX_PER_AUTHOR
    for host in world.hosts:
        if host.driver:
            assert len(host.machine._pool.entries) <= most
            assert len(host.machine._follower.tree.known) <= MAX_KNOWN
            assert len(host.machine._follower.jobs) <= 4


# The faults


def heal(world):
    world.network.heal()
    for host in world.hosts:
        host.announce_head = host.on_stripe_message = None
        host.reduces_wrongly = False
        _mend(host)


def _mend(host):
    host.fill_disk(False)
    host.thaw()
    if host.learner and host.learner.hung:
        host.runtime.after(0, host.detach)
        host.runtime.after(0, host.attach)
    host.start()
    host.resume()


def _some(world):
    return world.random.sample(world.hosts, world.random.randint(1, max(1, len(world.hosts) // 2)))


def _partition(world, both_ways):
    side = _some(world)
    world.network.cut(side, [host for host in world.hosts if host not in side], both_ways=both_ways)


def _cut_some_links(world):
    for host in _some(world):
        world.network.cut([host], _some(world), both_ways=world.random.random() < 0.7)


def _bad_weather(world):
    network, chance = world.network, world.random
    network.loss, network.duplication = chance.choice([0, 0.05, 0.3]), chance.choice([0, 0.2])
    network.jitter = chance.choice([0.5, 5])


def _crash(world):
    for host in _some(world):
        host.crash()


def _restart(world):
    for host in world.random.choice([_some(world), world.hosts]):
        host.crash()
        world.after(world.random.uniform(0, world.window_s), host.start)


def _freeze(world):
    world.random.choice(world.hosts).freeze()


def _pause(world):
    for host in _some(world):
        if host.awake:
            host.pause()


def _recover(world):
    world.network.heal()
    for host in _some(world):
        _mend(host)


def _bad_proposer(world):
    for host in _some(world):
        host.announce_head = world.random.choice(proposers.FAULTS)


def _bad_reducers(world):
    for host in _some(world):
        host.on_stripe_message = world.random.choice(reducers.FAULTS)


def _wrong_reducer(world):
    world.random.choice(world.hosts).reduces_wrongly = True


def _learner_fails(world):
    host = world.random.choice(world.hosts)
    if host.learner and world.random.random() < 0.5:
        host.learner.hung = True
    elif host.learner:
        host.runtime.after(0, host.detach)
        host.runtime.after(world.random.uniform(0, world.window_s), host.attach)


def _disk_fails(world):
    host = world.random.choice(world.hosts)
    if world.random.random() < 0.5:
        host.fill_disk(True)
    elif host.awake and host.tip:
        # The daemon mends its tip outside the driver, and so too a head that is about to be the tip.
        deltas = {candidate.delta.id for candidate in host.view.candidates}
        spare = (
            host.artifacts.ids
            - (host.artifacts.holds.held() - deltas)
            - {ref.id for ref in host.tip.artifacts}
        )
        if spare:
            host.corrupt(world.random.choice(sorted(spare)))


def _finish_early(world):
    if others := [host for host in world.hosts if host.trains][1:]:
        world.random.choice(others).run_out_of_steps()


def _rival_amendments(world):
    """The owner's key is used on two nodes at once."""
    for owner in world.random.sample(world.hosts, 2):
        _amend(world, owner)


def _amend(world, owner=None):
    owner, chance = owner or world.hosts[0], world.random
    if not (owner.awake and owner.tip):
        return
    held = [
        each for each in owner.ledger.ancestry(owner.tip.id, 4) if owner.artifacts.has(each.head.weights.id)
    ]
    trainers = sum(host.trains for host in world.hosts)
    changes = [
        {"back_to": chance.choice(held)},
        {"min_peers": chance.randint(1, min(trainers, 3))},
        {"count": owner.tip.round + chance.randint(1, 6)},
        {"window": world.window_s * chance.uniform(0.5, 1.5)},
    ]
    owner.amend(**chance.choice(changes))


FAULTS = (
    partial(_partition, both_ways=True),
    partial(_partition, both_ways=False),
    _cut_some_links,
    _bad_weather,
    _crash,
    _restart,
    _freeze,
    _pause,
    _recover,
    _recover,
    _bad_proposer,
    _bad_proposer,
    _learner_fails,
    _disk_fails,
    _amend,
)
