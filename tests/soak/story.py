"""What happens in the soak, stage by stage."""

import os
import random
import signal
import time
from itertools import cycle
from pathlib import Path

from tests.namespaces import support
from tests.runs.support import run_file
from tests.soak import verdict
from tests.soak.fleet import STRIPE_ABOVE, TRAIN
from tests.swarm import ordeals

# Each stage's share of the time.
SHARES = {"stripes": 0.1, "kills": 0.4, "partition": 0.2, "harm": 0.15}
STAGES = tuple(SHARES)
VICTIMS = ("daemon", "learner", "rank", "everything")
ROUNDS_APART = 20  # after a shorter fork the candidates are open again, and no branch is joined
SECOND_RUN_ROUNDS = 6


class Story:
    """Owns the clock, and the choice of whom to kill."""

    def __init__(self, fleet, length_s, seed):
        self.fleet, self.length_s = fleet, length_s
        self.chance = random.Random(seed)
        self.began = self.stage_ends = time.monotonic()

    def play(self, stages):
        first_loss = self.begin()
        for stage in stages:
            self.stage_ends = time.monotonic() + SHARES[stage] * self.length_s
            getattr(self, stage)()
        self.go_on_to_the_second_run()
        for line in verdict.judge(self.fleet, first_loss):
            self.say(line)

    def begin(self):
        """Returns the base's held-out loss."""
        fleet = self.fleet
        fleet.start(fleet.owner, fleet.hub, fleet.nat_a, fleet.nat_b, fleet.proxied)
        fleet.wait(lambda: fleet.owner.status()["best_eval_loss"], "the first held-out loss")
        first_loss = fleet.owner.heads()[0]["eval_loss"]
        self.all_contribute("the start")
        self.wait_for_route(fleet.proxied, fleet.hub, "proxied")
        self.wait_for_route(fleet.proxied, fleet.nat_a, "relayed")
        self.wait_for_route(fleet.nat_a, fleet.nat_b, "direct")
        assert len(fleet.trainers) == STRIPE_ABOVE
        assert not any(head.get("stripes") for head in fleet.owner.events("adopted"))
        fleet.start(fleet.thin, fleet.two_ranks)
        self.all_contribute("two more trainers joined")
        self.wait_for_heads(striped=True)
        return first_loss

    def stripes(self):
        fleet = self.fleet
        while True:
            resting = self.chance.sample(fleet.trainers, len(fleet.trainers) - STRIPE_ABOVE)
            for node in resting:
                node.cli("pause")
            self.wait_for_heads(striped=False)
            for node in resting:
                node.cli("resume")
            self.wait_for_heads(striped=True)
            self.all_contribute(f"leaving stripes, while {names(resting)} paused")
            if self.is_time_up():
                return

    def kills(self):
        fleet = self.fleet
        for count, victim in enumerate(cycle(VICTIMS)):
            if count >= len(VICTIMS) and self.is_time_up():
                return
            time.sleep(self.chance.uniform(0, 5))  # to a random moment of the round
            if victim == "daemon":
                self.kill_daemons([self.chance.choice(fleet.sound)])
            elif victim == "everything":
                self.kill_daemons(fleet.sound)
            else:
                node = fleet.two_ranks if victim == "rank" else self.chance.choice(fleet.trainers)
                self.kill_learner(node, victim)

    def kill_daemons(self, nodes):
        for node in nodes:
            node.daemon.kill()
        for node in nodes:
            node.daemon.wait()
            ordeals.check_nothing_lost(node)
        support.start(*nodes)
        self.wait_for_steps([node for node in nodes if node in self.fleet.trainers])
        self.all_contribute(f"killing the daemon of {names(nodes)}")

    def kill_learner(self, node, part):
        pid = node.status()["learner"]["pid"]
        ranks = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        os.kill(int(self.chance.choice(ranks)) if part == "rank" else pid, signal.SIGKILL)
        self.fleet.wait(lambda: node.status()["learner"]["pid"] not in (None, pid), "a new learner")
        self.wait_for_steps([node])
        self.all_contribute(f"killing a {part} of {node.home.name}")

    def partition(self):
        """Each side has three trainers, and a node that the others can dial."""
        fleet = self.fleet
        side = [fleet.owner, fleet.nat_a, fleet.two_ranks]  # whose hosts have no rules for `open_up` to undo
        others = ", ".join(fleet.hosts[node].outside for node in fleet.sound if node not in side)
        for node in side:
            fleet.hosts[node].filter("input", f"ip saddr {{ {others} }} drop")
            fleet.hosts[node].filter("output", f"ip daddr {{ {others} }} drop")
        since = fleet.owner.status()["round"]
        for round_ in range(since, since + ROUNDS_APART + 1, 5):
            fleet.wait_round(round_)
        fleet.wait(self.is_time_up, "the stage's end", patience_s=self.length_s)
        assert ordeals.authors(fleet.owner.heads(1)[0]).isdisjoint(ordeals.authors(fleet.hub.heads(1)[0]))
        self.say(
            f"The two sides are at rounds {fleet.owner.status()['round']} and {fleet.hub.status()['round']}"
        )
        joins = self.count_joins()
        for node in side:
            fleet.hosts[node].open_up()
        fleet.wait(lambda: self.count_joins() > joins, "a branch to be joined")
        self.all_contribute("the partition was joined")
        self.wait_for_heads(striped=True)

    def harm(self):
        fleet, harmful = self.fleet, self.fleet.harmful
        harmful.start(launcher=(*ordeals.FAULTY, "backwards"))
        fleet.throttle(harmful)

        def is_refused():
            refusals = (each for node in fleet.sound for each in node.events("refused"))
            return any(each["peer"] in harmful.peer_id for each in refusals)

        fleet.wait(is_refused, "a harmful candidate to be refused")
        fleet.wait(self.is_time_up, "the stage's end", patience_s=self.length_s)
        fleet.owner.cli("revoke", "harmful")

        def has_shut_it_out(node):
            return node.events("amended") and harmful.peer_id not in support.neighbours(node)

        fleet.wait_each(fleet.sound, has_shut_it_out, "the revocation")
        self.all_contribute("a harmful peer was refused and revoked")

    def go_on_to_the_second_run(self):
        """It trains on from the first, with Muon, and each of its heads needs every trainer."""
        fleet = self.fleet
        before, tip = fleet.owner.heads(2)
        work = SECOND_RUN_ROUNDS * (tip["work"] - before["work"])
        tables = {
            "start": {},
            "train": TRAIN | {"optimizer": "muon", "learning_rate": 1e-3},
            "rounds": {"work": work, "min_peers": len(fleet.trainers)},
            "merge": {"stripe_above": STRIPE_ABOVE},
        }
        fleet.owner.cli("next", run_file(fleet.folder, "second", **tables))
        fleet.owner.cli("finish")
        fleet.wait_each(fleet.sound, lambda node: node.status()["run_number"] == 2, "the second run")
        self.say("Every node has gone on to the second run")

        def has_ended():
            statuses = [node.status() for node in fleet.sound]
            ends = {(each["state"], each["learner"]["pid"], each["head"]) for each in statuses}
            return ends == {("finished", None, statuses[0]["head"])}

        fleet.wait(has_ended, "the second run's end")

    def count_joins(self):
        return sum(len(node.events("joined")) for node in self.fleet.sound)

    def wait_for_route(self, node, other, route):
        self.fleet.wait(lambda: support.link_between(node, other).get("route") == route, f"a {route} link")

    def wait_for_steps(self, nodes):
        """A cut from before a kill must not pass for a recovery."""
        self.fleet.wait_each(nodes, lambda node: node.status()["learner"]["steps"], "a step")

    def wait_for_heads(self, striped):
        """Two new ones in a row."""
        hub = self.fleet.hub
        known = len(hub.events("adopted"))

        def has_both():
            return [bool(head.get("stripes")) for head in hub.events("adopted")[known:][-2:]] == [striped] * 2

        self.fleet.wait(has_both, "striped heads" if striped else "whole heads")

    def all_contribute(self, after):
        self.fleet.wait_all_contribute()
        status = self.fleet.owner.status()
        loss = status["best_eval_loss"]
        self.say(f"All contribute after {after}: round {status['round']}, best held-out loss {loss:.3f}")

    def is_time_up(self):
        return time.monotonic() >= self.stage_ends

    def say(self, text):
        print(f"{(time.monotonic() - self.began) / 60:4.1f} min  {text}.", flush=True)


def names(nodes):
    return ", ".join(node.home.name for node in nodes)
