"""Starts and stops the daemon's tasks."""

import signal
from functools import partial

import structlog
import trio

from p2pd.control import learner_messages, messages, server
from p2pd.core.canonical import Record
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.home import Home
from p2pd.core.keys import Key
from p2pd.core.lock import locked
from p2pd.daemon import amending, logs, net_handlers
from p2pd.daemon.disk import Disk
from p2pd.daemon.driver import drive
from p2pd.daemon.handover import Handover
from p2pd.daemon.inbox import Inbox
from p2pd.daemon.keeper import Keeper
from p2pd.daemon.learner_link import LearnerLink
from p2pd.daemon.node import Node
from p2pd.daemon.reports import Reports
from p2pd.daemon.supervisor import Supervisor
from p2pd.net.swarm import Swarm
from p2pd.store.store import Store

log = structlog.get_logger()


def run(home: Home) -> None:
    """Serve until SIGTERM or SIGINT."""
    identity, settings = home.identity(), home.settings()
    key = Key.load(home.node_key_file)
    if key.public != identity.peer_id:
        raise UsageError("key_damaged", f"{home.node_key_file} is another node's key.", "Restore this one's.")
    logs.configure(settings.log_level)
    with locked(home), Store(home) as store:
        store.artifacts.recover()
        try:
            trio.run(_serve, Node(home, identity, key, settings, store, Disk()))
        except BaseExceptionGroup as group:
            expected, bugs = group.split((P2pdError, OSError))
            if bugs or expected is None:
                raise
            error: BaseException = expected
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error from None
    log.info("stopped")


async def _serve(node: Node) -> None:
    inbox = Inbox(node)
    node.swarm = Swarm(node.key, node.identity, node.settings, node.store, inbox)
    handover = Handover(node.home.handover_folder, node.store.artifacts)
    link, keeper = LearnerLink(node, handover), Keeper(node, handover)
    supervisor = Supervisor(node, link, handover)
    reports = Reports(node, link, supervisor, keeper)
    handlers: dict[type[Record], server.Handler] = {
        messages.GetStatus: reports.status,
        messages.GetPeers: reports.peers,
        messages.GetHeads: reports.heads,
        messages.SubmitAmendment: partial(amending.submit, node),
        learner_messages.Describe: link.describe,
        learner_messages.Found: link.found,
        learner_messages.Attach: link.attach,
        **net_handlers.handlers(node),
    }
    handover.reset()
    node.apply_revocations()
    node.open_run()
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            await nursery.start(node.swarm.run)
            await nursery.start(server.serve, node.home, handlers)
            log.info(
                "started",
                peer_id=node.identity.peer_id,
                addresses=node.swarm.addresses,
                home=str(node.home.path),
            )
            for task in (inbox.run, partial(drive, node, link), keeper.run, supervisor.run):
                nursery.start_soon(task)
            log.info("stopping", signal=signal.Signals(await anext(signals)).name)
            nursery.cancel_scope.cancel()
