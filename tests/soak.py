"""Everything at once, in network namespaces. It needs root.

    python -m tests.soak [--minutes 30] [--seed 0] [--keep DIR]

Six nodes fine-tune a tiny NF4 base with LoRA and Muon, through kills, a partition, a harmful peer and a
rollback. A step that runs late delays the next, so a short soak lasts longer than it was asked to.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.harness import Cluster, until
from tests.namespaces import support
from tests.namespaces.internet import Internet, obstacle
from tests.swarm import ordeals
from tests.texts import write_text

RUN = {
    "model": {"source": "tiny", "quantization": "nf4"},
    "adapter": {"rank": 8},
    "train": {"optimizer": "muon", "learning_rate": 1e-3, "batch_size": 2, "sequence_length": 64},
    "rounds": {"window": "8s"},
}
LINE = {"delay_ms": 25, "loss_percent": 1, "mbit_per_s": 20, "congestion": "cubic"}


class Soak:
    def __init__(self, internet, cluster, length_s, seed):
        self.internet, self.cluster, self.length_s = internet, cluster, length_s
        self.chance = random.Random(seed)
        self.began = time.monotonic()
        self.hosts = {}
        self.sound = []
        # The two-rank node and the one behind NAT hold the same text, and share it out.
        self.texts = [write_text(cluster.folder / f"{part}.txt", part) for part in range(4)]

    def play(self):
        self.begin()
        self.kill_until(0.30)
        self.join_late()
        self.partition(0.40, 0.50)
        self.harm_and_roll_back(0.55, 0.68)
        self.kill_until(0.85)
        self.kill_all()
        self.wait_until(0.96)
        self.end()

    def begin(self):
        host = self.internet.host()
        data = ("--data", self.texts[0], "--eval-data", self.texts[3])
        self.owner = self.cluster.found(*support.LISTEN, *data, name="owner", prefix=host.prefix, **RUN)
        self.hosts[self.owner] = host
        self.hub = self.join("hub", self.shaped())
        self.sound = [
            self.owner,
            self.hub,
            self.join("two-ranks", self.shaped(), "--data", self.texts[1], "--devices", "cpu,cpu"),
            self.join("behind-nat", self.internet.behind_nat(), "--data", self.texts[1]),
        ]
        support.start(*self.sound)
        self.all_contribute("the start")
        self.first_loss = self.owner.heads()[0]["eval_loss"]

    def kill_until(self, share):
        while self.share() < share:
            node, whom = self.chance.choice(self.sound), self.chance.choice(("daemon", "learner", "rank"))
            time.sleep(self.chance.uniform(0, 8))  # to a random moment of the round
            if whom == "daemon" or not (pid := node.status()["learner"]["pid"]):
                self.restart([node], f"{node.home.name}'s daemon")
                continue
            ranks = Path(f"/proc/{pid}/task/{pid}/children").read_text().split() if whom == "rank" else []
            os.kill(int(self.chance.choice(ranks or [pid])), signal.SIGKILL)
            # A cut from before the kill must not pass for a recovery.
            node.wait(lambda now, old=pid: now["learner"]["pid"] not in (None, old), "a new learner")
            node.wait(lambda now: now["learner"]["steps"], "its first step")
            self.all_contribute(f"killing {node.home.name}'s {'rank' if ranks else 'learner'}")

    def kill_all(self):
        self.restart(self.sound, "every daemon")

    def join_late(self):
        self.late = self.join("late", self.internet.host(), "--data", self.texts[2]).start()
        self.sound.append(self.late)
        self.all_contribute("a late joiner")

    def partition(self, start, end):
        self.wait_until(start)
        side = [self.hosts[self.owner], self.hosts[self.late]]
        others = ", ".join(host.outside for host in self.hosts.values() if host not in side)
        for host in side:
            host.filter("input", f"ip saddr {{ {others} }} drop")
            host.filter("output", f"ip daddr {{ {others} }} drop")
        apart = self.owner.status()["round"] + 4
        for node in self.sound:
            node.wait_round(apart)
        assert self.owner.heads()[apart]["head"] != self.hub.heads()[apart]["head"]
        self.wait_until(end)
        for host in side:
            host.open_up()
        self.all_contribute("a 2|3 partition")

    def harm_and_roll_back(self, start, end):
        self.wait_until(start)
        good = self.owner.heads(3)[0]
        self.owner.cli("pin", good["round"])
        harmful = self.join("harmful", self.internet.host(), "--data", self.texts[0])
        harmful.start(launcher=(*ordeals.FAULTY, "backwards"))

        def has_harmed(_status):
            refused = any(
                each["peer_id"] == harmful.peer_id and each["refusals"] for each in self.owner.peers()
            )
            return refused and harmful.peer_id in support.authors(self.owner)

        self.owner.wait(has_harmed, "a harmful candidate to be merged, and another refused")
        self.wait_until(end)
        self.say(f"With a harmful peer, the held-out loss is {self.loss()}")
        self.owner.cli("revoke", "harmful")
        self.owner.cli("rollback", good["round"])
        for node in self.sound:
            node.wait(lambda status: status["epoch"] == 1, "the rollback")
            node.wait(lambda _, node=node: harmful.peer_id not in support.neighbours(node), "the revocation")
        self.all_contribute("a revocation and a rollback")

    def end(self):
        last = ordeals.end_soon(self.sound)
        loss = until(lambda: self.owner.heads(1)[0]["eval_loss"], "the last head's held-out loss")
        assert loss < self.first_loss
        assert support.authors(self.hub) == {node.peer_id for node in self.trainers()}
        assert len({node.artifact_file(last["artifact"]).read_bytes() for node in self.sound}) == 1
        for node in self.sound:
            assert json.loads(node.cli("verify", "--json").stdout)["problems"] == []
        for node in self.cluster.nodes:
            node.stop()
            assert "Traceback" not in node.log(), f"see {node.log_file}"
        until(lambda: not self.leftovers(), "every process to end", timeout_s=10)
        self.say(
            f"Passed. {len(self.sound)} nodes hold artifact {last['artifact'][:12]} at round {last['round']}."
            f" Held-out loss: {self.first_loss:.3f} to {loss:.3f}"
        )

    def join(self, name, host, *arguments):
        token = support.invite(self.owner, "--name", name)
        node = self.cluster.join(*support.LISTEN, *arguments, token=token, name=name, prefix=host.prefix)
        self.hosts[node] = host
        return node

    def shaped(self):
        self.internet.shape(host := self.internet.host(), **LINE)
        return host

    def trainers(self):
        return [node for node in self.sound if node is not self.hub]

    def restart(self, nodes, whom):
        for node in nodes:
            node.daemon.kill()
        for node in nodes:
            node.daemon.wait()
            ordeals.check_nothing_lost(node)
        support.start(*nodes)
        self.all_contribute(f"killing {whom}")

    def all_contribute(self, after):
        began = time.monotonic()
        ordeals.until_all_contribute(self.sound, self.trainers())
        self.say(f"All contribute again {time.monotonic() - began:.0f} s after {after}; loss {self.loss()}")

    def loss(self):
        return f"{self.owner.status()['eval_loss']:.3f}"

    def leftovers(self):
        return [pid for host in self.hosts.values() for pid in host.pids()]

    def share(self):
        return (time.monotonic() - self.began) / self.length_s

    def wait_until(self, share):
        time.sleep(max(0.0, (share - self.share()) * self.length_s))

    def say(self, text):
        print(f"{(time.monotonic() - self.began) / 60:4.1f} min  {text}.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0, help="chooses whom to kill")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the homes and the logs")
    options = parser.parse_args()
    if options.minutes <= 0 or (options.keep and options.keep.exists()):
        parser.error("give --minutes above 0, and a --keep that does not exist yet")
    if why := obstacle(shaping=True):
        sys.exit(f"The soak {why}.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the daemons are ended too
    with tempfile.TemporaryDirectory(prefix="p2pd-soak-") as scratch, Internet() as internet:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        with closing(Cluster(folder)) as cluster:
            Soak(internet, cluster, 60 * options.minutes, options.seed).play()


if __name__ == "__main__":
    main()
