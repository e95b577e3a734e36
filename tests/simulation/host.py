"""A simulated daemon: the real round machine and pruning policy, on a clock, disk and network of ours."""

from functools import partial

from p2pd.core.records import Amendment, SignedAmendment
from p2pd.rounds import actions
from p2pd.rounds.machine import Machine
from p2pd.rounds.messages import Records, Status, Want
from p2pd.rounds.tree import SUFFIX
from p2pd.store.pruning import retention
from tests.simulation import jobs, records
from tests.simulation.disk import Disk
from tests.simulation.learner import Learner

NEVER = float("inf")


class Host:
    def __init__(self, world, index):
        self.world = world
        self.index = index
        self.credential = records.credential(index)
        self.peer_id = self.credential.peer_id
        self.disk = Disk()
        self.machine = None  # while it is down
        self.learner = None
        self.frozen = None  # or what waits for the thaw
        self.minting = 0
        self.adoptions = []  # (time, head)
        self.refusals = []  # (peer id, reason)
        self.cuts, self.lost = [], []
        # What kind of machine it is.
        self.trains = True
        self.dials_only = False
        self.speed = 1000 / world.window_s  # work per second
        self.batch = 1  # work comes in multiples of it
        self.step_s = self.transfer_s = world.window_s / 50
        self.merge_s = world.window_s / 100
        self.clock_rate = 1.0
        # How it misbehaves.
        self.work_times, self.norm_times, self.sends_nan = 1, 1.0, False
        self.merge = records.merge
        self.announce_head = None  # called once, in place of announcing its next head
        self._life = self._attaches = 0
        self._boot_s = 0.0
        self._timer_at = NEVER

    def __repr__(self):
        tip = self.tip
        where = f"round {tip.round} {tip.id[:6]} work {tip.work}" if tip else "no tip"
        return f"<{self.index}: {self.machine.state if self.machine else 'down'}, {where}>"

    @property
    def tip(self):
        return self.disk.tip and self.disk.tip.head

    @property
    def awake(self):
        return self.machine is not None and self.frozen is None

    def clock(self):
        return self._boot_s + self.clock_rate * self.world.now

    def after(self, delay_s, call, *arguments):
        """Schedule something that a crash cancels and a freeze holds back."""
        self.world.after(delay_s, self._happen, self._life, call, arguments)

    # What can be done to it

    def start(self):
        if self.machine:
            return
        world, disk = self.world, self.disk
        self._boot_s = world.random.uniform(0, 1e5)
        self.machine = Machine(
            world.manifest, world.genesis, self.peer_id, partial(records.sign, self.credential)
        )
        line = disk.ancestry(self.tip.id, SUFFIX) if self.tip else []
        self.machine.restore(
            self.clock(), disk.amendments, line, disk.candidates.values(), lambda ref: disk.holds([ref])
        )
        for other in world.network.neighbours(self):
            self.machine.connected(other.peer_id)
            other.after(world.network.latency_s(), other.machine.connected, self.peer_id)
        self.after(0, self.attach)

    def crash(self):
        if self.machine:
            self.machine = self.learner = self.frozen = None
            self._life, self._timer_at, self.minting = self._life + 1, NEVER, 0
            for other in self.world.network.neighbours(self):
                other.after(0, other.machine.disconnected, self.peer_id)

    def freeze(self):
        if self.awake:
            self.frozen = []

    def thaw(self):
        waiting, self.frozen = self.frozen or [], None
        for call, arguments in waiting:
            self.after(0, call, *arguments)

    def attach(self):
        if not self.trains or self.learner or (self.tip and self.machine.rules.reached(self.tip)):
            return
        if self.machine.tip is None:
            self.after(self.world.window_s / 4, self.attach)
            return
        self._attaches += 1
        self.learner = Learner(self, self._attaches)
        self.machine.attached(self.clock())

    def detach(self):
        self.learner = None
        self.machine.detached()

    def pause(self):
        self.after(0, lambda: self.machine.pause() or None)

    def resume(self):
        self.after(0, lambda: self.machine.resume())

    def stop(self):
        """As on SIGTERM."""
        self.pause()
        self.world.run(2 * self.step_s)
        self.world.until(lambda: not self.machine.unshared(self.clock()), "hand-over")
        self.crash()

    def corrupt(self, artifact_id):
        self.disk.artifacts.discard(artifact_id)
        self.machine.dropped({artifact_id})

    def amend(self, back_to=None, **changes):
        """As the owner's commands do."""
        disk, opener = self.disk, None
        number = len(disk.amendments) + 1
        if back_to:
            epoch = 1 + sum(each.amendment.rollback is not None for each in disk.amendments)
            head = back_to.head.replace(epoch=epoch, amendments=number, momentum=None)
            opener, changes["rollback"] = records.sign(self.credential, head, back_to.candidates), head.id
        amendment = Amendment(run=self.world.genesis.run, number=number, after=self.tip.id, **changes)
        signed = SignedAmendment(amendment=amendment, signature=records.UNSIGNED)
        disk.amendments.append(signed)
        self.world.referee.amended(amendment)
        self.machine.amend(self.clock(), signed, opener)
        self.world.network.gossip(self, Records(amendments=(signed,)))
        self._poll()

    # What the daemon's tasks do

    def receive(self, sender, message):
        if isinstance(message, Status):
            self.machine.heard(self.clock(), sender.peer_id, message)
        elif isinstance(message, Want):
            self.world.network.send(self, sender, self.disk.supply(message))
        else:
            self.machine.received(self.clock(), sender.peer_id, message)

    def publish(self, signed):
        if self.sends_nan:
            self.world.poisoned.add(signed.candidate.id)
        self.disk.store([signed.candidate.delta])
        self.disk.candidates[signed.candidate.id] = signed
        self.cuts.append(signed.candidate)
        self.machine.cut(self.clock(), signed)

    def _happen(self, life, call, arguments):
        if life != self._life:
            return
        if self.frozen is not None:
            self.frozen.append((call, arguments))
            return
        if call(*arguments) is not False and life == self._life:
            self._poll()

    def _poll(self):
        machine, now = self.machine, self.clock()
        machine.observe(disk_failed=self.disk.full, dials_only=self.dials_only)
        for action in machine.poll(now):
            if self.machine is machine:
                self._carry_out(action)
        if self.machine is not machine:
            return
        assert machine.wake_at > now, f"{self} would spin: it asks to be woken at once"
        due_at = self.world.now + (machine.wake_at - now) / self.clock_rate + 1e-7
        if due_at < self._timer_at - 1e-6:
            self._timer_at = due_at
            self.after(due_at - self.world.now, self._timer, due_at)

    def _timer(self, due_at):
        if due_at != self._timer_at:
            return False
        self._timer_at = NEVER
        return True

    def _advance(self, job):
        delay_s = next(job, None)
        if delay_s is not None:
            self.after(delay_s, self._advance, job)
        return delay_s is None

    def _carry_out(self, action):
        world = self.world
        match action:
            case actions.Send(peer_id, message):
                world.network.send(self, world.by_id[peer_id], message)
            case actions.Announce(news) if news.heads and self.announce_head:
                instead, self.announce_head = self.announce_head, None
                instead(self, news.heads[0])
            case actions.Announce(news):
                world.network.gossip(self, news)
            case actions.Adopt(signed, ancestors):
                world.referee.adopting(self, signed)
                self.disk.adopt(signed, ancestors)
                self.adoptions.append((world.now, signed.head))
                self.after(0, self._prune)
                self.after(0, self.attach)
            case actions.Amend(signed):
                if signed.amendment.number > len(self.disk.amendments):
                    self.disk.amendments.append(signed)
                self.after(0, self.attach)
            case actions.LearnerOrders():
                self.learner.direct(action)
            case actions.Refused(peer_id, refusal):
                self.refusals.append((peer_id, refusal.reason))
            case actions.Lost(candidate):
                self.lost.append(candidate)
            case _:
                self.after(0, self._advance, jobs.do(self, action))

    def _prune(self):
        if self.minting:
            return False
        machine, disk = self.machine, self.disk
        leases = [s.lease for _, s in machine.neighbours.fresh(self.clock()) if s.lease is not None]
        kept = retention(disk, self.world.genesis, machine.in_use(), leases)
        if doomed := disk.artifacts - kept.keep({}, 0):
            machine.dropped(doomed)
            disk.artifacts -= doomed
            oldest = self.tip.round - SUFFIX
            disk.candidates = {k: c for k, c in disk.candidates.items() if c.candidate.start.round >= oldest}
        return bool(doomed)
