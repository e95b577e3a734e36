"""A home that an old daemon leaves in the middle of a run, and a new one takes up."""

import json
import secrets
import signal
import socket
from contextlib import contextmanager

import pytest

from tests.harness import PATIENCE_S, until
from tests.mixed_releases.support import (
    FAR_OFF,
    OPEN_ROUNDS,
    assert_no_refusals,
    assert_one_history,
    assert_verified,
    chain,
    train_to,
    two_nodes,
    work_of,
)

pytestmark = pytest.mark.slow
LOSSES = {1: 3.5, 2: 1.25, 3: 2.0}  # by round; neither round 1 nor 2 is kept for long by default
PINNED, BEST = 1, 2


def record_losses(node):
    """Attach for a moment as a learner that measures held-out losses, which the scripted one does not."""
    heads = node.heads()
    with socket.socket(socket.AF_UNIX) as control, control.makefile("rw") as lines:
        control.settimeout(PATIENCE_S)
        control.connect(str(node.home / "control.sock"))

        def send(**message):
            print(json.dumps(message), file=lines, flush=True)

        send(op="describe")
        genesis = json.loads(lines.readline())["result"]["genesis"]
        send(
            op="attach",
            attach_id=secrets.token_hex(8),
            schema_hash=genesis["schema_hash"],
            layout_hash=genesis["layout_hash"],
            base_fingerprint=genesis["base"]["fingerprint"],
        )
        assert "result" in json.loads(lines.readline())
        for round_, loss in LOSSES.items():
            send(op="evaluated", head=heads[round_]["head"], loss=loss)
        until(lambda: losses(node.heads()) == LOSSES, "the held-out losses")


def losses(heads):
    return {head["round"]: head["eval_loss"] for head in heads if head["eval_loss"] is not None}


def own_notes(heads):
    """What the node itself has noted of each head."""
    return [[head[name] for name in ("proposer", "adopted_at", "eval_loss", "pinned")] for head in heads]


@contextmanager
def frozen(node):
    node.daemon.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        node.daemon.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(("ending", "role"), [("stop", "member"), ("kill", "owner")])
def test_an_upgraded_home_keeps_everything_and_finishes_with_its_old_peer(cluster, old, new, ending, role):
    nodes = owner, member = two_nodes(cluster, old, old, len(LOSSES))
    node, peer = (owner, member) if role == "owner" else (member, owner)
    train_to(len(LOSSES), nodes)
    record_losses(node)
    node.cli("pin", PINNED)
    owner.cli("amend", "--count", FAR_OFF)
    member.wait(lambda status: status["count"] == FAR_OFF, "the amendment")
    learners = [each.learn() for each in nodes]
    cut = node.wait_round(len(LOSSES) + 3)["work"]["cut"]
    assert_no_refusals(nodes)

    getattr(node, ending)()
    for learner in learners:
        learner.kill()
        learner.wait()
    # The peer may hold a better tip, which must not arrive before the two daemons' views are compared.
    with frozen(peer):
        before = old.json(node, "heads", "--offline")
        new.take_over(node).start()
        status = node.wait(
            lambda status: status["state"] not in ("waiting_for_genesis", "syncing"), "its tip"
        )
        assert chain(node.heads()) == chain(before)
        assert own_notes(node.heads()) == own_notes(before)
        assert (status["head"], status["count"]) == (before[-1]["head"], FAR_OFF)
        assert status["work"]["merged"] == work_of(node, before) > 0
        assert status["work"]["cut"] >= cut

    count = max(each.status()["round"] for each in nodes) + OPEN_ROUNDS + 1
    owner.cli("amend", "--count", count)
    train_to(count, nodes)

    assert_one_history(nodes)
    assert_verified(node, (old, new))
    until(lambda: not node.heads()[3]["held"], "pruning")
    heads, status = node.heads(), node.status()
    assert status["work"]["cut"] > cut
    assert losses(heads) == LOSSES
    assert (status["best_round"], status["best_eval_loss"]) == (BEST, LOSSES[BEST])
    assert [head["round"] for head in heads if head["pinned"]] == [PINNED]
    assert [heads[round_]["held"] for round_ in (PINNED, BEST)] == [True, True]
