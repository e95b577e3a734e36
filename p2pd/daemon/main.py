"""Builds the daemon's parts, each from those before it, and starts and stops their tasks."""

import os
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import closing

import structlog
import trio

from p2pd.control import learner_messages, messages, server
from p2pd.control.history import heads_report
from p2pd.core.canonical import Record
from p2pd.core.errors import P2pdError
from p2pd.core.home import Home
from p2pd.core.lock import locked
from p2pd.core.stopping import daemon_signals
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.event_queue import EventQueue
from p2pd.daemon.driver.jobs import Jobs
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.driver.merges import Merges
from p2pd.daemon.driver.sender import MessageSender
from p2pd.daemon.driver.stripes.desk import StripeDesk
from p2pd.daemon.handover import Handover
from p2pd.daemon.learner.founding import Founder
from p2pd.daemon.learner.seat import LearnerSeat
from p2pd.daemon.learner.supervisor import Supervisor
from p2pd.daemon.maintenance.disk_space import DiskSpace
from p2pd.daemon.maintenance.loop import maintain
from p2pd.daemon.maintenance.pruner import Pruner
from p2pd.daemon.maintenance.repair import Repairer
from p2pd.daemon.operator import downloads, http_server, logs, network_requests
from p2pd.daemon.operator.buffer_watch import BufferWatch
from p2pd.daemon.operator.event_log import EventLog
from p2pd.daemon.operator.fleet import Fleet
from p2pd.daemon.operator.own_telemetry import OwnTelemetry
from p2pd.daemon.operator.peer_report import peers_report
from p2pd.daemon.operator.status_report import StatusReporter
from p2pd.daemon.operator.steering import Steering
from p2pd.daemon.operator.systemd import Notifier
from p2pd.daemon.operator.tracking import Tracking
from p2pd.daemon.operator.warnings import about_the_home
from p2pd.daemon.peers.backfill import Backfill
from p2pd.daemon.peers.inbox import Inbox
from p2pd.daemon.revocation_proof import revocation_proof
from p2pd.daemon.runs.changeover import Changeover
from p2pd.daemon.runs.earlier import EarlierRuns
from p2pd.daemon.runs.early_stop import EarlyStop
from p2pd.daemon.runs.elsewhere import Elsewhere
from p2pd.daemon.runs.envelopes import RunNetwork
from p2pd.daemon.runs.notices import RunNotices
from p2pd.daemon.runs.router import RunRouter
from p2pd.daemon.runs.succession import Succession
from p2pd.daemon.runtime import Runtime
from p2pd.daemon.settings import LiveSettings
from p2pd.daemon.signer import Signer
from p2pd.daemon.start_and_stop import replay_tip, sync_tip
from p2pd.store.checkpoints import Checkpoints
from p2pd.store.merging import Merger
from p2pd.store.screening import Screener
from p2pd.store.shared_memory import SharedMemory
from p2pd.store.slices import Slicer
from p2pd.store.store import Store, require_ledger
from p2pd.store.working_files import WorkingFiles

log = structlog.get_logger()


def run(home: Home) -> None:
    """Serve until SIGTERM or SIGINT."""
    home.identity()  # it has the home's version, so it is read first
    require_ledger(home)  # before the lock file, so that a refused home stays untouched
    settings, notifier = LiveSettings(home), Notifier()
    with locked(home), closing(Changeover(home)) as changeover:
        _run_one(home, settings, notifier, changeover)
        while changeover.departure:
            settings.restart()
            _run_one(home, settings, notifier, changeover)


def _run_one(home: Home, settings: LiveSettings, notifier: Notifier, changeover: Changeover) -> None:
    """The daemon's life in one run."""
    with (
        Store(home) as store,
        closing(EventLog(store.events)) as event_log,
        closing(SharedMemory(home)) as memory,
        store.artifacts.working_in(WorkingFiles(home.store_folder, memory)),
        closing(Handover(home.handover_folder, store.artifacts, memory)) as handover,
    ):
        logs.configure(settings.current.log_level, event_log.note)
        store.artifacts.recover()
        changeover.open_run(store)
        merger = Merger(store.artifacts, store.ledger)
        checkpoints = Checkpoints(store.artifacts, store.ledger, merger)
        replay_tip(store, checkpoints)
        try:
            trio.run(
                _serve, home, settings, store, merger, checkpoints, handover, event_log, notifier, changeover
            )
        except BaseExceptionGroup as group:
            expected, bugs = group.split((P2pdError, OSError))
            if bugs or expected is None:
                raise
            error: BaseException = expected
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error from None
        sync_tip(checkpoints)
        if changeover.departure:
            log.info("leaving run", number=store.runs.number)
            changeover.commit(store, event_log)
        else:
            log.info("stopped")


async def _serve(
    home: Home,
    settings: LiveSettings,
    store: Store,
    merger: Merger,
    checkpoints: Checkpoints,
    handover: Handover,
    event_log: EventLog,
    notifier: Notifier,
    changeover: Changeover,
) -> None:
    identity, key, ledger, artifacts = home.identity(), home.node_key(), store.ledger, store.artifacts
    signer = Signer(key, identity.credential, lambda: settings.current.name)
    network = RunNetwork(key, identity, changeover.same_ports(settings.current), store)
    network.run_number = store.runs.number
    network.prove_revocations_with(lambda revoked: network.addressed(revocation_proof(ledger, revoked)))

    def reload() -> None:
        if settings.reload():
            network.reconfigure(settings.current)
            logs.configure(settings.current.log_level, event_log.note)

    with (
        trio.open_signal_receiver(*daemon_signals()) as signals,
        closing(EarlierRuns(home, network)) as earlier,
    ):
        async with trio.open_nursery() as nursery:
            runtime = Runtime(nursery)
            events = EventQueue(runtime)
            disk = DiskHealth(runtime, events.wake_driver)
            merges = Merges(runtime, events, merger)
            jobs = Jobs(runtime, events, store, disk, network, Screener(artifacts, ledger), merges)
            sender, slicer = MessageSender(network, settings), Slicer(artifacts, ledger)
            stripes = StripeDesk(runtime, events, store, disk, network, sender, signer, slicer)
            driver = Driver(runtime, events, store, checkpoints, disk, network, sender, signer, jobs, stripes)

            backfill = Backfill(ledger, disk, network, driver)
            inbox = Inbox(ledger, network, driver, backfill)

            space = DiskSpace(home.path, artifacts, settings, disk)
            pruner = Pruner(
                runtime, store, checkpoints, driver, space.pruning_budget, lambda: store.runs.own().kept
            )
            repairer = Repairer(store, disk, network, events, merges, pruner, handover, space)

            founder = Founder(home, store, driver, signer, handover)
            seat = LearnerSeat(store, disk, driver, signer, handover, founder, repairer)
            supervisor = Supervisor(home, settings, disk, driver, founder, seat)

            steering = Steering(store, driver, disk, changeover.is_paused)
            buffers = BufferWatch(store, identity.peer_id)
            fleet = Fleet(ledger, driver, inbox.names, identity.peer_id)
            tracking = Tracking(home, settings)

            notices, early_stop = RunNotices(home, store, network, signer), EarlyStop(home, ledger, driver)
            succession = Succession(
                home, settings, store, disk, network, driver, seat, supervisor, notices, changeover
            )

            def warnings() -> dict[str, list[str]]:
                return {
                    "disk": about_the_home(home, settings, disk, pruner, repairer),
                    "buffers": buffers.warnings(),
                    "tracker": tracking.warnings(),
                    "runs": succession.warnings() + early_stop.warnings(),
                }

            status = StatusReporter(
                identity, settings, ledger, disk, space, network, driver, seat, supervisor, warnings, fleet
            )
            telemetry = OwnTelemetry(settings, network, driver, status, fleet)
            signer.telemetry = telemetry.for_candidate
            elsewhere = Elsewhere(home, store, network)

            def peers() -> messages.PeersReport:
                report = peers_report(network, driver, inbox, fleet, identity.peer_id)
                return elsewhere.added_to(report, driver.view())

            handlers: dict[type[Record], server.Handler] = {
                messages.GetStatus: _answering(status.report),
                messages.GetPeers: _answering(peers),
                messages.GetHeads: lambda request, _: trio.to_thread.run_sync(heads_report, store, request),
                messages.GetEvents: event_log.report,
                messages.Pause: steering.pause,
                messages.Resume: steering.resume,
                messages.SubmitAmendment: steering.amend,
                learner_messages.Describe: seat.describe,
                learner_messages.Found: seat.found,
                learner_messages.Attach: seat.attach,
                **network_requests.handlers(network, identity.peer_id),
            }

            await nursery.start(
                network.run, RunRouter(network.run_number, inbox, notices, earlier, elsewhere)
            )
            if settings.current.metrics:
                await nursery.start(http_server.serve, settings.current.metrics, status, peers)
            await nursery.start(server.serve, home, handlers)
            log.info("started", peer_id=identity.peer_id, addresses=network.addresses, home=str(home.path))
            notifier.send("READY=1")
            nursery.start_soon(notifier.beat, status.headline)
            nursery.start_soon(maintain, driver, ledger, checkpoints, disk, space, pruner, repairer)
            nursery.start_soon(buffers.run, driver.has_genesis)
            nursery.start_soon(tracking.run, driver.has_genesis)
            nursery.start_soon(downloads.show_long_ones, network)
            nursery.start_soon(fleet.run)
            nursery.start_soon(telemetry.tell_neighbours)
            for task in (driver.run, backfill.run, seat.rescue_cuts, supervisor.run, event_log.run):
                nursery.start_soon(task)
            changeover.end(store, settings.current)
            nursery.start_soon(early_stop.run)
            nursery.start_soon(steering.keep_pause)
            nursery.start_soon(succession.run, nursery.cancel_scope.cancel)
            await _obey(signals, reload, steering, notifier, changeover)
            nursery.cancel_scope.cancel()
        changeover.is_paused = steering.is_paused


def _answering(report: Callable[[], Record]) -> server.Handler:
    async def handler(_request: Record, _connection: server.ControlConnection) -> Record:
        return report()

    return handler


async def _obey(
    signals: AsyncIterator[int],
    reload: Callable[[], None],
    steering: Steering,
    notifier: Notifier,
    changeover: Changeover,
) -> None:
    """Reload on SIGHUP, and return when it is time to stop. A second signal cuts the leave-taking short."""
    had_terminal = os.isatty(2)
    # A closed terminal sends SIGHUP too, and then nobody wants a daemon left behind.
    while (number := await anext(signals)) == signal.SIGHUP and os.isatty(2) == had_terminal:
        notifier.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        reload()
        notifier.send("READY=1")
    changeover.call_off()
    log.info("stopping", signal=signal.Signals(number).name)
    notifier.send("STOPPING=1")
    async with trio.open_nursery() as nursery:

        async def leave() -> None:
            await steering.leave()
            nursery.cancel_scope.cancel()

        nursery.start_soon(leave)
        await anext(signals)
        nursery.cancel_scope.cancel()
