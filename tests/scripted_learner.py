"""A learner in numpy, for tests that need many. It speaks the same protocol as `p2pd.attach`.

It fits a linear model by SGD on noisy data of its own, so `held_out_loss` falls as the run goes well.
With `--drift`, each step also adds that to every other weight, so `drift` tells how many steps a head holds.
"""

import argparse
import secrets
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from p2pd.control.client import Client
from p2pd.control.learner_messages import Attach, Cut, Describe, Description, Found, Orders, Progress
from p2pd.core.errors import DaemonDownError
from p2pd.core.genesis import TensorSpec
from p2pd.core.home import Home

FEATURES = 32
BATCH = 8
TRUTH = np.linspace(-1, 1, FEATURES, dtype=np.float32)


def held_out_loss(weights_file):
    return float(1 + np.sum((load_file(weights_file)["w"][:FEATURES] - TRUTH) ** 2))


def drift(weights_file):
    return float(load_file(weights_file)["w"][FEATURES:].mean())


def hand_over(description, values):
    name = f"scripted-{secrets.token_hex(8)}"
    path = Path(description.handover_folder) / name
    save_file({"w": values.astype(np.float32)}, path)
    path.chmod(0o640)  # the daemon may be another user
    return name


def join(client, size):
    while (description := client.call(Describe(), Description)).genesis is None:
        if description.may_found:
            spec = TensorSpec(path="w", kind="float", shape=(size,), role="trainable")
            weights = hand_over(description, np.zeros(size))
            client.call(
                Found(tensors=(spec,), weights=weights, base_fingerprint="0" * 64, base_length=0), Description
            )
        time.sleep(0.05)
    genesis = description.genesis
    request = Attach(
        attach_id=secrets.token_hex(8),
        schema_hash=genesis.schema_hash,
        layout_hash=genesis.layout_hash,
        base_fingerprint=genesis.base.fingerprint,
    )
    return description, client.call(request, Orders)


def train(client, options):
    description, orders = join(client, options.size)
    if options.card:
        from p2pd.control.learner_messages import Devices, DeviceUse  # release 0.1.0 has neither

        cards = (DeviceUse(device=f"cuda:{n}", name=name) for n, name in enumerate(options.card))
        client.send(Devices(devices=tuple(cards)))
    random = np.random.default_rng(options.seed)
    tip = local = reference = loss = None
    started = time.monotonic()
    served, work, sequence, steps = orders.cuts, 0, 0, 0
    last_round = orders.tip.round + options.rounds
    while not orders.finished and orders.tip.round < last_round:
        if orders.cuts > served and work and orders.tip.epoch == tip.epoch:
            file = hand_over(description, (local - reference) * options.delta_times)
            claimed = work * options.work_times
            client.send(Cut(file=file, sequence=sequence, start=tip, work=claimed, loss=loss))
            served, work, sequence, reference = orders.cuts, 0, sequence + 1, local.copy()
        if orders.tip != tip and Path(orders.weights_file).exists():
            head = load_file(orders.weights_file)["w"]
            keep = tip is not None and tip.epoch == orders.tip.epoch
            local, work = (head + (local - reference), work) if keep else (head.copy(), 0)
            reference, tip, served = head, orders.tip, orders.cuts
        if tip and not orders.paused:
            x = random.standard_normal((BATCH, FEATURES), np.float32)
            error = x @ (local[:FEATURES] - TRUTH) - random.standard_normal(BATCH, np.float32)
            local[:FEATURES] -= options.rate * (x.T @ error) / BATCH
            local[FEATURES:] += 1e-4 * random.standard_normal(local.size - FEATURES, np.float32)
            local[FEATURES:] += options.drift * options.speed
            work, steps = work + BATCH * options.speed, steps + 1
            loss = float(np.mean(np.nan_to_num(error).astype(float) ** 2))
            if steps % 10 == 1 or options.deaf_s:
                total, elapsed_s = steps * BATCH * options.speed, time.monotonic() - started
                client.send(Progress(steps=steps, work=total, elapsed_s=elapsed_s))
            time.sleep(options.deaf_s)
        timeout_s = options.step_s
        while newer := client.receive(Orders, timeout_s):
            orders, timeout_s = newer, 0


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--home", required=True)
    parser.add_argument(
        "--size", type=int, default=1024, help="values in the model, if this learner founds it"
    )
    parser.add_argument("--rounds", type=float, default=float("inf"), help="leave after so many")
    parser.add_argument("--seed", type=int, default=None)
    parser.add_argument("--step-s", type=float, default=0.05)
    parser.add_argument("--deaf-s", type=float, default=0.0, help="more, which no order cuts short")
    parser.add_argument("--speed", type=int, default=1, help="each step stands for this many")
    parser.add_argument("--card", action="append", help="the name of a GPU that it claims to have")
    parser.add_argument("--drift", type=float, default=0.0)
    parser.add_argument("--rate", type=float, default=0.01)
    parser.add_argument("--delta-times", type=float, default=1.0)
    parser.add_argument("--work-times", type=int, default=1)
    options = parser.parse_args()
    deadline = time.monotonic() + 3600
    while time.monotonic() < deadline:
        try:
            with Client(Home.locate(options.home)) as client:
                return train(client, options)
        except (DaemonDownError, FileNotFoundError):
            time.sleep(0.1)
        except Exception as error:
            if "I/O error" not in str(error):  # safetensors' words for a full or emptied hand-over folder
                raise
            time.sleep(0.1)


if __name__ == "__main__":
    main()
