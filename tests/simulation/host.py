"""A simulated daemon: the real driver, jobs and pruner, on a clock, disk and network of ours."""

from contextlib import suppress

from p2pd.core.errors import P2pdError
from p2pd.core.holds import Hold, Holds
from p2pd.core.records import Amendment, SignedAmendment
from p2pd.core.stripes import UNCAPPED_BANDWIDTH
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.event_queue import EventQueue
from p2pd.daemon.driver.jobs import Jobs
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.driver.merges import Merges
from p2pd.daemon.driver.stripes.desk import StripeDesk
from p2pd.daemon.maintenance.pruner import Pruner
from p2pd.daemon.peers.record_requests import wanted_records
from p2pd.rounds import actions, events
from p2pd.rounds.amendment_tree import AmendmentTree
from p2pd.rounds.messages import Status, Want
from p2pd.rounds.stripe_messages import StripeMessage
from tests.simulation import records
from tests.simulation.disk import Disk, Tensors
from tests.simulation.learner import Learner
from tests.simulation.runtime import Runtime
from tests.simulation.slices import Slicer

ROOMY = 10**9  # a disk budget that never binds


class WatchedDriver(Driver):
    """The daemon's own. Its host sees each action, and adds nothing to it."""

    host = None

    async def _step(self, machine):
        polled_at = self._runtime.now()
        await super()._step(machine)
        assert machine.wake_at > polled_at, f"{self.host} would spin: it asks to be woken at once"

    async def _carry_out(self, action):
        self.host.witness(action)
        await super()._carry_out(action)
        if type(action) in (actions.Adopt, actions.Amend):
            self._runtime.after(0, self.host.attach)


class Host:
    def __init__(self, world, index):
        self.world = world
        self.index = index
        self.credential = records.credential(index)
        self.peer_id = self.credential.peer_id
        self.disk = Disk(self)
        self.ledger, self.artifacts = self.disk.ledger, self.disk.artifacts
        self.runtime = self.driver = self.health = None  # while it is down
        self.learner = None
        self.adoptions = []  # (time, head)
        self.refusals = []  # (peer id, reason)
        self.cuts, self.lost, self.forecasts, self.not_joined = [], [], [], []
        # What kind of machine it is.
        self.trains = True
        self.dials_only = False
        self.speed = 1000 / world.window_s  # work per second
        self.pass_work = None
        self.batch = 1  # work comes in multiples of it
        self.step_s = self.transfer_s = world.window_s / 50
        self.up_s = self.down_s = 0.0  # a thin link takes this long for each delta, one after another
        self.up_free_at = self.down_free_at = 0.0
        self.bandwidth = UNCAPPED_BANDWIDTH
        self.merge_s = world.window_s / 100
        self.disk_s = 0.0
        self.clock_rate = 1.0
        # How it misbehaves.
        self.work_times, self.norm_times, self.sends_nan = 1, 1.0, False
        self.merge = records.merge
        self.announce_head = None  # called once, in place of announcing its next head
        self.corrupted = set()
        self.reduces_wrongly = False
        self.on_stripe_message = None  # may do harm, and returns whether the message is to be dropped
        self.has_said_done = False
        self._is_settling = False
        self._attaches = 0

    def __repr__(self):
        tip = self.tip
        where = f"round {tip.round} {tip.id[:6]} work {tip.work}" if tip else "no tip"
        return f"<{self.index}: {self.view.state if self.driver else 'down'}, {where}>"

    @property
    def tip(self):
        return self.ledger.signed_tip and self.ledger.signed_tip.head

    @property
    def view(self):
        return self.driver.view()

    @property
    def machine(self):
        """For checks of its memory, and those that run too often to build a view."""
        return self.driver._machine

    @property
    def awake(self):
        return self.driver is not None and self.runtime.frozen is None

    @property
    def has_long_steps(self):
        world = self.world
        window_s = min(host.step_s for host in world.hosts) * 2 if world.auto else world.window_s
        return world.protocol > 1 and self.step_s > window_s / 2

    def post(self, event, delay_s=0):
        self.runtime.after(delay_s, self.driver.events.post, event)

    # What can be done to it

    def start(self):
        if self.driver:
            return
        network, disk, tensors = self.world.network, self.disk, Tensors(self)
        port = network.port(self)
        self.artifacts.holds = Holds()
        signer = records.signer(self.credential)
        runtime = self.runtime = Runtime(self.world, self.clock_rate)
        queue = EventQueue(runtime)
        health = self.health = DiskHealth(runtime, queue.wake_driver)
        jobs = Jobs(runtime, queue, disk, health, port, tensors, Merges(runtime, queue, tensors))
        desk = StripeDesk(runtime, queue, disk, health, port, port, signer, Slicer(self))
        self.driver = WatchedDriver(
            runtime, queue, disk, disk.checkpoints, health, port, port, signer, jobs, desk
        )
        self.driver.host = self
        self.fill_disk(disk.full)
        runtime.spawn(self.driver.run)
        runtime.spawn(self._maintain, Pruner(runtime, disk, disk.checkpoints, self.driver, lambda: ROOMY))
        for other in network.neighbours(self):
            self.post(events.PeerConnected(other.peer_id))
            other.post(events.PeerConnected(self.peer_id), network.latency_s())
        runtime.after(0, self.attach)
        if self._is_settling:  # the script has waited for its daemon
            runtime.spawn(self._settle, None)

    def crash(self):
        if self.driver:
            self.runtime.end()
            self.driver = self.learner = None
            for other in self.world.network.neighbours(self):
                other.post(events.PeerDisconnected(self.peer_id))

    def freeze(self):
        if self.awake:
            self.runtime.freeze()

    def thaw(self):
        if self.driver:
            self.runtime.thaw()

    def attach(self):
        if not self.trains or self.learner or self.view.run_is_over:
            return
        if self.tip is None:
            self.runtime.after(self.world.window_s / 4, self.attach)
            return
        self._attaches += 1
        self.learner = Learner(self, self._attaches)
        self.driver.events.post(events.LearnerAttached(True))

    def detach(self):
        self.learner = None
        self.driver.events.post(events.LearnerAttached(False))

    def run_out_of_steps(self):
        """As a script that calls `settle`, and then exits."""
        if self.learner and self.awake and not self.learner.hung and not self.disk.full:
            self.trains, self._is_settling = False, True
            self.runtime.spawn(self._settle, self.learner.last_cut())

    async def _settle(self, signed):
        if signed:
            await self.publish(signed, 0)
        self.has_said_done = True
        await self.driver.events.send(events.LearnerDone(self._offset()))
        self._is_settling = False
        self.detach()

    def pause(self):
        self.post(events.OperatorPaused(True))

    def resume(self):
        self.post(events.OperatorPaused(False))

    def stop(self):
        """As on SIGTERM."""
        self.pause()
        self.world.until(lambda: self.view.paused and not self.view.handing_over, "hand-over")
        self.crash()

    def fill_disk(self, full):
        self.disk.full = full
        if self.driver and full:
            self.health.pause("The disk is full.", full=True)
        elif self.driver and self.health.trouble:
            self.health.resume()

    def corrupt(self, artifact_id):
        self.artifacts.ids.discard(artifact_id)
        self.corrupted.add(artifact_id)
        self.driver.events.post(events.ArtifactsLost(frozenset([artifact_id])))

    def amend(self, back_to=None, **changes):
        """As the owner's commands do."""
        earlier = (each.amendment for each in self.ledger.amendments())
        rules, opener = AmendmentTree(self.world.manifest, earlier).senior, None
        number = rules.amendments + 1
        if back_to:
            head = back_to.head.reopened(len(rules.rollbacks) + 1, number)
            opener = records.sign(self.credential, head, back_to.candidates)
            changes["rollback"] = head.id
        if self.world.protocol > 1:
            changes |= {"version": self.world.protocol, "previous": rules.last_amendment}
        amendment = Amendment(run=self.world.genesis.run, number=number, after=self.tip.id, **changes)
        signed = SignedAmendment(amendment=amendment, signature=records.UNSIGNED)

        async def submit():
            with suppress(P2pdError, OSError):  # the command would fail, and say why
                await self.driver.amend(signed, opener)

        self.runtime.spawn(submit)
        self.world.run(0)

    # What the daemon's other tasks do

    def receive(self, sender, message):
        if isinstance(message, Want):
            self.world.network.send(self, sender, wanted_records(self.ledger, message))
            if message.listed:
                self.driver.events.post(events.ListedWanted(sender.peer_id, message.listed))
        elif isinstance(message, StripeMessage):
            if not (self.on_stripe_message and self.on_stripe_message(self, sender, message)):
                self.driver.stripes.hear(sender.peer_id, message)
        elif isinstance(message, Status):
            self.driver.events.post(events.StatusHeard(sender.peer_id, message))
        else:
            self.driver.events.post(events.RecordsReceived(sender.peer_id, message))

    async def publish(self, signed, order):
        with Hold(self.artifacts.holds, [signed.candidate.delta]):
            stored = []
            await self.health.retry_write(lambda: stored.append(self._store_cut(signed)))
            await self.driver.events.send(events.CutAnswered(order, stored[0]))

    def _store_cut(self, signed):
        if self.world.protocol > 1:
            signed = signed.replace(candidate=signed.candidate.replace(offset=self._offset()))
        self.artifacts.add(signed.candidate.delta)
        self.ledger.add_candidate(signed)
        self.cuts.append(signed.candidate)
        self.world.referee.cut(signed.candidate)
        if self.sends_nan:
            self.world.poisoned.add(signed.candidate.id)
        return signed

    def _offset(self):
        return self.cuts[-1].span[1] if self.cuts else 0

    async def _maintain(self, pruner):
        while True:
            await self.health.wake_maintenance.wait()
            self.fill_disk(self.disk.full)  # a write may have failed just before there was room again
            await pruner.prune()
            for head in self.machine._branches.displaced:
                assert self.artifacts.has_all(head.artifacts), f"{self} pruned a displaced tip"
            assert not self.tip or self.artifacts.has_all(self.tip.artifacts), f"{self} pruned its tip"
            for candidate in self.machine._pool.held_open_by(self.peer_id):
                sound = self.artifacts.has(candidate.delta.id) or candidate.delta.id in self.corrupted
                assert sound, f"an open candidate was pruned under {self}"

    # What the checks want to know

    def witness(self, action):
        match action:
            case actions.Send():
                pass
            case actions.LearnerOrders() if self.learner:
                self.learner.direct(action)
            case actions.Refused(peer_id, refusal):
                self.refusals.append((peer_id, refusal.reason))
            case actions.WorkLost(candidate, _):
                self.lost.append(candidate)
            case actions.BranchNotJoined(head, refusal):
                self.not_joined.append((head.id, refusal.reason))
            case actions.ForecastJob(recipe):
                self.forecasts.append(recipe)
