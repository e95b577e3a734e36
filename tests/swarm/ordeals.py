"""Faults done to real daemons. The tests run them small, and `make bench-faults` at full size."""

import random
import signal
import time

from p2pd.cli.store.verify import audit
from p2pd.core.home import Home
from p2pd.store.store import Store
from tests.harness import PATIENCE_S, finish, until
from tests.namespaces import support
from tests.scripted_learner import BATCH, drift, held_out_loss

FAULTY = ("-m", "tests.swarm.faulty_daemon")


def training(cluster, size, *learner_options, **tables):
    """A swarm in which every node has had work merged. Returns the nodes and their learners."""
    nodes = [cluster.found(**tables).start(), *cluster.grow(size - 1)]
    learners = [node.learn(*learner_options) for node in nodes]
    until_all_contribute(nodes)
    return nodes, learners


def authors(head):
    return {candidate["peer_id"] for candidate in head["candidates"]}


def until_all_contribute(nodes, trainers=None):
    """Wait until all hold a new head that has a candidate from each trainer."""
    everyone = {node.peer_id for node in trainers or nodes}
    since = max(node.wait(lambda status: status["head"], "a tip")["round"] for node in nodes)

    def held_by_all():
        fit = (
            {head["head"] for head in node.heads(8) if head["round"] > since and authors(head) >= everyone}
            for node in nodes
        )
        return set.intersection(*fit)

    until(held_by_all, "a head with everyone's work")


def check_nothing_lost(node):
    """With the daemon dead: every head that it logged as adopted is on record, and the tip is whole."""
    home, adopted = Home(node.home), node.events("adopted")
    with Store(home) as store:
        assert audit(store, home.identity()).problems == []
        heads = [store.find_head(event["head"]).head for event in adopted]
        tip = store.ledger.tip().signed.head
        assert (tip.epoch, tip.work) >= max((head.epoch, head.work) for head in heads)
        store.head_files("tip")


def kill_at_random(cluster, kills, seed=0):
    """SIGKILL a daemon, a learner or everything, `kills` times. Returns how often each was the victim."""
    chance, victims = random.Random(seed), []
    nodes, learners = training(cluster, 3, "--size", 400_000, rounds={"window": "0.3s"})
    for index in range(kills):
        at = chance.randrange(len(nodes))
        nodes[at].wait_round(nodes[at].status()["round"] + chance.randrange(2))
        time.sleep(chance.uniform(0, 0.4))  # to a random moment of the round
        victims.append(("daemon", "learner", "daemon", "everything", "daemon")[index % 5])
        whom = range(len(nodes)) if victims[-1] == "everything" else [at]
        daemons = [] if victims[-1] == "learner" else [nodes[each] for each in whom]
        trainers = [] if victims[-1] == "daemon" else whom
        for process in [node.daemon for node in daemons] + [learners[each] for each in trainers]:
            process.kill()
        for node in daemons:
            node.daemon.wait()
            check_nothing_lost(node)
            node.start(wait=False)
        for each in trainers:
            learners[each].wait()
            learners[each] = nodes[each].learn()
        for node in daemons:
            node.wait_until_up()
    end_and_verify(nodes)
    return {victim: victims.count(victim) for victim in sorted(set(victims))}


def crash_in_commits(cluster, steps):
    """Kill one node of two at each of these steps of the store's commits."""
    nodes, _ = training(cluster, 2, rounds={"window": "0.2s", "min_peers": 2})
    victim = nodes[1]
    victim.wait_round(8)  # by then every round prunes something
    victim.kill()
    for step in steps:
        victim.start(wait=False, launcher=(*FAULTY, f"crash:{step}"))
        assert victim.daemon.wait(PATIENCE_S) == -signal.SIGKILL, victim.log()[-3000:]
        check_nothing_lost(victim)
    victim.start()
    end_and_verify(nodes)


def end_soon(nodes):
    """Amend the count to a few rounds from now. A short round may overtake the command, so it is retried."""
    owner = nodes[0]
    for ahead in (4, 16, 64, 256):
        if owner.cli("amend", "--count", owner.status()["round"] + ahead, check=False).returncode == 0:
            break
    return finish(nodes)


def end_and_verify(nodes):
    until_all_contribute(nodes)
    last = end_soon(nodes)
    for node in nodes:
        node.cli("verify")
    return last


def with_harm(cluster, harms, *, sound=5, rounds=12, window="2s", trim=0.0, **more):
    """Train to the end beside one peer for each harm: "nan", or a scripted learner's options.

    Returns the sound nodes, the others, and the held-out loss at the start and at the end.
    """
    settings = {"window": window, "count": rounds, "min_peers": sound} | more
    good = [cluster.found(rounds=settings, merge={"codec": "fp32", "trim": trim}).start()]
    good += cluster.grow(sound - 1)
    bad = [cluster.join() for _ in harms]
    for node, harm in zip(bad, harms, strict=True):
        node.start(launcher=(*FAULTY, "nan")) if harm == "nan" else node.start()
    for seed, (node, harm) in enumerate(zip(good + bad, [()] * sound + list(harms), strict=True)):
        node.learn("--seed", seed, *(() if harm == "nan" else harm))
    last = finish(good)
    first = good[0].heads()[0]["artifact"]
    return good, bad, [held_out_loss(good[0].artifact_file(each)) for each in (first, last["artifact"])]


def one_fast_node(cluster, *, speed, slow, min_peers, rounds, window="1s"):
    """Returns the nodes, the fast one first, and the share of its progress that the last head holds."""
    settings = {"window": window, "count": rounds, "min_peers": min_peers}
    plain_step = {"rule": "whitened", "root_ema": 1.0, "momentum": 0.0}  # which neither adds nor takes any
    nodes = [cluster.found(rounds=settings, merge=plain_step).start(), *cluster.grow(slow)]
    for node in nodes:
        node.learn("--drift", 1e-3, "--speed", speed if node is nodes[0] else 1)
    last = finish(nodes)
    steps = last["work"]["cut"] / BATCH
    return nodes, drift(nodes[0].artifact_file(last["artifact"])) / (1e-3 * steps)


def partition(internet, cluster, *, window_s, rounds_apart):
    """Drop every packet between two nodes and three, and then let them through again.

    Returns a head of the two's, one of the three's, and the seconds until all five held one artifact.
    """
    hosts = [internet.host() for _ in range(5)]
    nodes = [support.found(cluster, hosts[0], window=window_s).start()]
    nodes += [support.join(cluster, host) for host in hosts[1:]]
    support.start(*nodes[1:])
    for node in nodes:
        support.wait_linked(node, *(other for other in nodes if other is not node))
        node.learn("--step-s", window_s / 20)
    until_all_contribute(nodes)

    three = ", ".join(host.address for host in hosts[2:])
    for host in hosts[:2]:
        host.filter("input", f"ip saddr {{ {three} }} drop")
        host.filter("output", f"ip daddr {{ {three} }} drop")
    apart = max(node.status()["round"] for node in nodes) + rounds_apart
    for node in nodes:
        node.wait_round(apart)
    of_two, of_three = (next(h for h in nodes[at].heads() if h["round"] == apart - 1) for at in (0, 2))
    assert authors(of_two).isdisjoint(authors(of_three))

    for host in hosts[:2]:
        host.open_up()
    healed = time.monotonic()
    until(lambda: len({node.status()["artifact"] for node in nodes}) == 1, "one artifact")
    return of_two, of_three, time.monotonic() - healed
