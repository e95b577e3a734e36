"""Three trainers and a hub go through three LoRA runs on one base, and each counts the bytes that reach it.

    sudo python -m benchmarks.queued_runs

Each node is in a network namespace, and is driven by the commands of docs/experiments.md. One is killed
before the first change of runs. The last run gets a new rate, and is then finished by hand.
"""

import json
import sys
import tempfile
import tomllib
from contextlib import closing
from pathlib import Path
from typing import Any

import tomli_w

from p2pd.learner.builtin import tiny
from tests.harness import Cluster, Node, finish, until
from tests.namespaces.internet import Host, Internet, obstacle
from tests.runs.support import finished
from tests.texts import write_text
from tests.watching.support import scalars

NAMES = ("a", "b", "c", "hub")
NEW_RATE = 1e-5


def save_base(folder: Path) -> int:
    model = tiny.tiny_model()
    model.config.update(
        {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 128, "num_hidden_layers": 4}
    )
    type(model)(model.config).save_pretrained(folder)
    tiny.tiny_tokenizer().save_pretrained(folder)
    return (folder / "model.safetensors").stat().st_size


def received_bytes(host: Host) -> int:
    """By the kernel, so with every header and repeat."""
    (link,) = json.loads(host.run("ip", "-json", "-stats", "link", "show", "eth0"))
    return int(link["stats64"]["rx"]["bytes"])


def show(node: Node, *words: object) -> str:
    done = node.cli(*words)
    print(f"{node.home.name}$ p2pd {' '.join(map(str, words))}\n{done.stdout}{done.stderr}", flush=True)
    return str(done.stdout)


def queue_two(owner: Node, folder: Path) -> None:
    first: dict[str, Any] = tomllib.loads(owner.cli("config", "show").stdout)
    second = first | {"name": "higher-rate", "train": first["train"] | {"learning_rate": 2e-3}}
    third = {
        "name": "train-on",
        "start": {"run": "previous", "head": "best"},
        "train": first["train"] | {"warmup_rounds": 0, "warmup_steps": 0},
        "rounds": {"min_peers": 3},
    }
    for name, table in (("second", second), ("third", third)):
        (folder / f"{name}.toml").write_text(tomli_w.dumps(table))
    show(owner, "next", folder / "second.toml", folder / "third.toml")


def steer(trainers: list[Node]) -> None:
    owner = trainers[0]
    owner.wait(lambda status: status["run_number"] == 3 and status["round"], "run 3", timeout_s=600)
    show(owner, "amend", "--learning-rate", NEW_RATE)
    rounds = [until(lambda n=node: n.events("learning rate"))[0]["from_round"] for node in trainers]  # type: ignore[misc]
    print(f"The trainers took the new rate from rounds {rounds}.")
    owner.wait_round(max(rounds) + 2)
    show(owner, "finish")
    show(owner, "wait")


def train(cluster: Cluster, hosts: list[Host], folder: Path) -> None:
    base_bytes = save_base(folder / "base")
    texts = [write_text(folder / f"{part}.txt", part) for part in range(3)]
    nodes = [cluster.node(name, host.prefix) for name, host in zip(NAMES, hosts, strict=True)]
    a, b, c, hub = nodes
    job = ("--model", folder / "base", "--lora", "--work", "10k", "--min-peers", "3")
    show(a, "init", *job, "--data", texts[0], "--eval-split", "1%", "--name", "a")
    a.configure(tensorboard=True)
    token = a.start().cli("invite").stdout.strip()
    for node, data in ((hub, ()), (b, ("--data", texts[1])), (c, ("--data", texts[2]))):
        node.cli("join", token, "--follow", "--name", node.home.name, *data)
        node.start()
    a.wait(lambda status: status["state"] == "finished", "the first run", timeout_s=600)
    finish(nodes)
    after_first = list(map(received_bytes, hosts))

    c.kill()
    queue_two(a, folder)
    for node in (a, b, hub):
        node.wait(lambda status: (status["run_number"], status["round"]) == (2, 0), "run 2")
    show(hub, "peers")
    c.start()
    steer([a, b, c])
    for node in nodes:
        finished(node, 3)
    finish(nodes)

    for node in (a, c):
        show(node, "runs")
    for name, curves in scalars(a.home / "tensorboard").items():
        print(f"TensorBoard's rates of {name}:", *(f"{r}:{v:.2g}" for r, v in curves["train/learning_rate"]))
    print(f"\nThe base is {base_bytes / 1e6:.1f} MB. MB received in run 1, and in runs 2 and 3 together:")
    for name, host, first in zip(NAMES, hosts, after_first, strict=True):
        print(f"{name:<4} {first / 1e6:6.1f} {(received_bytes(host) - first) / 1e6:6.1f}")


def main() -> None:
    if why := obstacle():
        sys.exit(f"This benchmark {why}.")
    with (
        tempfile.TemporaryDirectory() as folder,
        Internet() as internet,
        closing(Cluster(Path(folder))) as cluster,
    ):
        train(cluster, [internet.host() for _ in NAMES], Path(folder))


if __name__ == "__main__":
    main()
