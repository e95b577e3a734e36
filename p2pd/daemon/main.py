"""Starts and stops the daemon's tasks."""

import os
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from functools import partial

import structlog
import trio

from p2pd.control import learner_messages, messages, server
from p2pd.core.canonical import Record
from p2pd.core.errors import P2pdError
from p2pd.core.home import Home
from p2pd.core.lock import locked
from p2pd.daemon import amending
from p2pd.daemon.driver.loop import drive
from p2pd.daemon.learner.handover import Handover
from p2pd.daemon.learner.session import LearnerLink
from p2pd.daemon.learner.supervisor import Supervisor
from p2pd.daemon.maintenance.disk import Disk
from p2pd.daemon.maintenance.repair import Keeper
from p2pd.daemon.node import Node
from p2pd.daemon.operator import http_server, logs, network_requests
from p2pd.daemon.operator.event_log import Recorder
from p2pd.daemon.operator.reports import Reports
from p2pd.daemon.operator.steering import Steering
from p2pd.daemon.operator.systemd import Notifier
from p2pd.daemon.peers.inbox import Inbox
from p2pd.net.network import Network
from p2pd.store.store import Store

log = structlog.get_logger()


def run(home: Home) -> None:
    """Serve until SIGTERM or SIGINT."""
    identity, settings, key = home.identity(), home.settings(), home.node_key()
    with Store(home) as store, locked(home), closing(Recorder(store.events)) as recorder:
        logs.configure(settings.log_level, recorder.note)
        store.artifacts.recover()
        try:
            trio.run(_serve, Node(home, identity, key, settings, store, Disk()), recorder)
        except BaseExceptionGroup as group:
            expected, bugs = group.split((P2pdError, OSError))
            if bugs or expected is None:
                raise
            error: BaseException = expected
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error from None
        log.info("stopped")


async def _serve(node: Node, recorder: Recorder) -> None:
    notifier, inbox = Notifier(), Inbox(node)
    node.network = Network(node.key, node.identity, node.settings, node.store)
    handover = Handover(node.home.handover_folder, node.store.artifacts)
    link, keeper = LearnerLink(node, handover), Keeper(node, handover)
    supervisor = Supervisor(node, link, handover)
    steering = Steering(node, link, partial(logs.configure, record=recorder.note))
    reports = Reports(node, link, supervisor, keeper, steering)
    handlers: dict[type[Record], server.Handler] = {
        messages.GetStatus: _answering(reports.status),
        messages.GetPeers: _answering(reports.peers),
        messages.GetHeads: reports.heads,
        messages.GetEvents: recorder.report,
        messages.Pause: steering.pause,
        messages.Resume: steering.resume,
        messages.SubmitAmendment: partial(amending.submit, node),
        learner_messages.Describe: link.describe,
        learner_messages.Found: link.found,
        learner_messages.Attach: link.attach,
        **network_requests.handlers(node),
    }
    handover.reset()
    node.apply_revocations()
    node.open_run()
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            await nursery.start(node.network.run, inbox)
            if node.settings.metrics:
                await nursery.start(http_server.serve, node.settings.metrics, reports)
            await nursery.start(server.serve, node.home, handlers)
            log.info(
                "started",
                peer_id=node.identity.peer_id,
                addresses=node.network.addresses,
                home=str(node.home.path),
            )
            notifier.send("READY=1")
            nursery.start_soon(notifier.beat, reports.headline)
            for task in (inbox.run, partial(drive, node, link), keeper.run, supervisor.run, recorder.run):
                nursery.start_soon(task)
            await _obey(signals, steering, notifier)
            nursery.cancel_scope.cancel()


def _answering(report: Callable[[], Record]) -> server.Handler:
    async def handler(_request: Record, _connection: server.ControlConnection) -> Record:
        return report()

    return handler


async def _obey(signals: AsyncIterator[int], steering: Steering, notifier: Notifier) -> None:
    """Reload on SIGHUP, and return when it is time to stop. A second signal cuts the leave-taking short."""
    had_terminal = os.isatty(2)
    # A closed terminal sends SIGHUP too, and then nobody wants a daemon left behind.
    while (number := await anext(signals)) == signal.SIGHUP and os.isatty(2) == had_terminal:
        notifier.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        steering.reload()
        notifier.send("READY=1")
    log.info("stopping", signal=signal.Signals(number).name)
    notifier.send("STOPPING=1")
    async with trio.open_nursery() as nursery:

        async def leave() -> None:
            await steering.leave()
            nursery.cancel_scope.cancel()

        nursery.start_soon(leave)
        await anext(signals)
        nursery.cancel_scope.cancel()
