"""A peer's fault stops nothing. This node's own ends the network, and keeps its traceback."""

import errno
import traceback
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from p2pd.core.errors import Refusal
from p2pd.net.errors import LinkError
from p2pd.net.peers.admission import Admission
from p2pd.net.transfer.seeder import Seeder
from p2pd.store.database import damaged
from tests.net.support import PATIENCE_S, noise, until

pytestmark = pytest.mark.slow


def raising(error):
    def faulty(*_):
        raise error

    return faulty


async def assert_ended_by(node, error):
    await until(lambda: node.crash)
    assert node.crash.split(lambda each: each is error)[1] is None
    assert "in faulty" in "".join(traceback.format_exception(node.crash))


@pytest.mark.parametrize("method", ["connected", "received", "gossiped", "refused", "disconnected"])
@pytest.mark.parametrize("kind", ["bug", "damaged ledger", "an error that links expect"])
async def test_an_error_in_the_listener_ends_the_network(run, method, kind):
    error = {"bug": KeyError(), "damaged ledger": damaged(Path("ledger"), "is damaged")}.get(kind)
    error = error or LinkError("closed", "Not from this link.")
    node = run.member()
    node.may_crash = True
    setattr(node, method, raising(error))
    other = await run.node().start(await node.start())
    await until(lambda: node.crash or (node.peers and other.peers))
    other.network.send(node.id, b"refuse me")
    other.network.publish(b"news")
    if method == "disconnected":
        await other.stop()
    await assert_ended_by(node, error)


async def test_so_does_a_refusal_from_the_method_that_takes_refusals(run):
    node, other = await run.pair()
    error = Refusal("unwelcome", "Again.")
    node.may_crash, node.refused = True, raising(error)
    other.network.send(node.id, b"refuse me")
    await assert_ended_by(node, error)


async def test_a_download_does_not_take_the_listeners_error_for_its_own(run, monkeypatch, nursery):
    node, liar = await run.pair()
    error = damaged(Path("ledger"), "is damaged")
    node.may_crash, node.refused = True, raising(error)
    ref = liar.hold(noise(100)).ref
    monkeypatch.setattr(liar.store.artifacts, "read_chunk", lambda *_: bytes(100))
    nursery.start_soon(lambda: node.network.fetch(ref, patience_s=PATIENCE_S))
    await assert_ended_by(node, error)


async def test_a_bug_in_a_links_task_ends_the_network(run, monkeypatch, nursery):
    node, other = await run.pair()
    error, ref = KeyError(), node.hold(b"wanted").ref
    node.may_crash = True
    monkeypatch.setattr(Seeder, "_read", raising(error))
    nursery.start_soon(lambda: other.network.fetch(ref, patience_s=PATIENCE_S))
    await assert_ended_by(node, error)


async def test_a_bug_in_a_dial_ends_the_network(run, monkeypatch):
    node, error = run.node(), KeyError()
    node.may_crash = True
    monkeypatch.setattr(Admission, "request", raising(error))
    await node.start(await run.member().start())
    await assert_ended_by(node, error)


async def test_a_disk_error_in_the_listener_is_logged_and_drops_only_that_message(run):
    node, other = await run.pair()

    def received(peer_id, payload):
        if payload == b"first":
            raise OSError(errno.EIO, "Input/output error")
        node.messages.append(payload)

    node.received = received
    with capture_logs() as lines:
        other.network.send(node.id, b"first")
        other.network.send(node.id, b"second")
        await until(lambda: node.messages)
    assert (node.messages, node.refusals, node.events) == ([b"second"], [], [("connected", other.id)])
    assert any("Input/output error" in line.get("why", "") for line in lines)
