"""Requests with one value spoilt, against a real daemon. `P2PD_FUZZ_EXAMPLES` makes the search longer."""

import contextlib
import json
import os
import random
import socket

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.harness import PATIENCE_S

ODD = [
    None,
    True,
    -1,
    0,
    1,
    2**63 - 1,
    2**64,
    1e308,
    float("nan"),
    "",
    "..",
    "base",
    "\0",
    "\ud800",
    "f" * 64,
]
ODD += [[], {}, [[]], {"": 1}, "x" * 5000, "0" * 16, [2**62, 2**62]]
WEIGHTS = {"path": "w", "kind": "float", "shape": [4], "role": "trainable"}


def spoilt(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        copy = value.copy()
        key = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        copy[key] = spoilt(copy[key], chance)
        return copy
    return chance.choice(ODD)


def converse(node, *messages):
    """Send everything, hang up, and return the answers that came."""
    save_file({"w": np.ones(4, np.float32)}, node.home / "handover/file")
    with socket.socket(socket.AF_UNIX) as client, contextlib.chdir(node.home):
        client.settimeout(PATIENCE_S)
        client.connect("control.sock")
        client.sendall(b"".join(json.dumps(message).encode() + b"\n" for message in messages))
        client.shutdown(socket.SHUT_WR)
        answers = []
        with contextlib.suppress(ConnectionResetError):
            answers += map(json.loads, client.makefile())
    return answers


@pytest.mark.slow
def test_no_request_stops_the_daemon(cluster):
    chance, examples = random.Random(0), int(os.environ.get("P2PD_FUZZ_EXAMPLES", 300))
    node = cluster.found(rounds={"window": "0.2s"}).start()
    found = {"op": "found", "tensors": [WEIGHTS], "weights": "file", "base_fingerprint": "0" * 64}
    found |= {"base_length": 0, "base_files": {"config.json": "absent"}}
    for _ in range(examples // 3):
        converse(node, spoilt(found, chance))
    genesis = converse(node, found | {"base_files": {}})[0]["result"]["genesis"]
    attach = {"op": "attach", "attach_id": "0" * 16, "base_fingerprint": genesis["base"]["fingerprint"]}
    attach |= {name: genesis[name] for name in ("schema_hash", "layout_hash")}
    start = {"head": node.status()["head"], "parent": "0" * 64, "epoch": 0, "round": 0}
    amendment = {"version": 2, "run": genesis["run"], "number": 1, "after": start["head"], "count": 5}
    talks = [
        [{"op": "heads", "limit": 5, "before_round": 3}],
        [{"op": "ping", "peer_id": node.peer_id, "count": 1}],
        [{"op": "amend", "amendment": {"amendment": amendment, "signature": "0" * 128}, "rollback": None}],
        [attach],
        [attach, {"op": "cut", "file": "file", "sequence": 0, "start": start, "work": 1, "loss": 1.0}],
        [attach, {"op": "progress", "steps": 1, "work": 1, "loss": 1.0}],
        [attach, {"op": "reset", "work": 1}],
        [attach, {"op": "evaluated", "head": start["head"], "loss": 1.0}],
    ]

    reasons = {answer["error"]["reason"] for answer in converse(node, *talks[2])}  # it is sound, but unsigned
    for _ in range(examples):
        *sound, last = chance.choice(talks)
        answers = converse(node, *sound, spoilt(last, chance))
        reasons |= {answer["error"]["reason"] for answer in answers if "error" in answer}

    assert {"bad_request", "unknown_op", "bad_handover", "bad_signature"} <= reasons
    assert node.status()["peer_id"] == node.peer_id
    node.stop()
    node.cli("verify")
