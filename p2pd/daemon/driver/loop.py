"""The loop that steps the round machine, commits what it decides, and carries out the rest."""

from collections.abc import Callable
from dataclasses import dataclass

from p2pd.core.holds import Hold
from p2pd.core.presence import SignedPresence
from p2pd.core.records import SignedAmendment, SignedHead
from p2pd.core.text import short
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.event_queue import EventQueue
from p2pd.daemon.driver.jobs import Jobs
from p2pd.daemon.driver.sender import MessageSender
from p2pd.daemon.driver.stripes.desk import StripeDesk
from p2pd.daemon.runtime import Runtime
from p2pd.daemon.signer import Signer
from p2pd.net.network import Network
from p2pd.rounds import actions
from p2pd.rounds.events import OwnerAmended
from p2pd.rounds.machine import Machine
from p2pd.rounds.messages import Records
from p2pd.rounds.tree import SUFFIX
from p2pd.rounds.view import View
from p2pd.store import amendments
from p2pd.store.checkpoints import Checkpoints
from p2pd.store.store import Store

_DONE = "done"  # the ledger's name for this node's word that it is


@dataclass
class Driver:
    """Owns the round machine, and every commit of a genesis, a tip or an amendment.

    Others post to `events`, and read `view()`. Between two turns the machine and the ledger agree.
    """

    _runtime: Runtime
    events: EventQueue
    _store: Store
    _checkpoints: Checkpoints
    _disk: DiskHealth
    _network: Network
    _sender: MessageSender
    _signer: Signer
    _jobs: Jobs
    stripes: StripeDesk

    def __post_init__(self) -> None:
        self.has_genesis = self._runtime.flag()
        self.orders: actions.LearnerOrders | None = None  # the latest
        self.wake_learner = self._runtime.wakeup()
        self._turn = self._runtime.semaphore(1)
        self._machine = self._restore()

    def view(self) -> View | None:
        """None until the node knows the genesis."""
        return self._machine.view(self._runtime.now()) if self._machine else None

    async def run(self) -> None:
        await self.has_genesis.wait()
        assert self._machine
        machine, state = self._machine, None
        while True:
            async with self._turn:
                await self._step(machine)
            if machine.state != state:
                state = machine.state
                self._runtime.log.info("state", state=state)
            await self.events.wake_driver.wait(max(0.0, machine.wake_at - self._runtime.now()))

    async def begin(self, commit_genesis: Callable[[], object]) -> None:
        """Start the machine from what that blocking call commits, unless another genesis came first."""
        async with self._turn:
            if self._machine is None:
                await self._runtime.in_thread(commit_genesis)
                self._machine = self._restore()

    async def amend(self, signed: SignedAmendment, rollback: SignedHead | None) -> None:
        """Commit and spread an amendment that the owner made on this node, or raise why not."""
        async with self._turn:
            with Hold(self._store.artifacts.holds, rollback.head.artifacts if rollback else ()):
                await self._runtime.in_thread(amendments.commit, self._store, signed, rollback)
            if self._machine:  # ahead of the queue, where a rival with its number may wait
                self._machine.handle(self._runtime.now(), OwnerAmended(signed, rollback))
        self._network.set_revoked(self._store.ledger.revocations())
        self._sender.announce(Records(amendments=(signed,)))
        self.events.wake_driver.set()

    def _restore(self) -> Machine | None:
        ledger, artifacts = self._store.ledger, self._store.artifacts
        self._network.set_revoked(ledger.revocations())
        if ledger.genesis() is None:
            return None
        machine = Machine(*ledger.run, self._signer.peer_id, self._signer, artifacts.holds)
        tip = ledger.tip()
        line = ledger.ancestry(tip.signed.head.id, SUFFIX) if tip else []
        machine.restore(
            self._runtime.now(),
            ledger.amendments(),
            line,
            ledger.candidates(0),
            artifacts.has,
            [signed for signed in ledger.displaced() if artifacts.has(signed.head.weights.id)],
            ledger.fact(_DONE, SignedPresence),
            ledger.own_work()[0],
        )
        self.has_genesis.set()
        return machine

    async def _step(self, machine: Machine) -> None:
        # No wait may come between taking and polling, or the machine could adopt what was just pruned.
        events, waiting = self.events.take()
        for at, event in events:
            machine.handle(at, event)
        now, disk_failed = self._runtime.now(), self._disk.trouble is not None
        if disk_failed:  # its files may be the room that the node is waiting for
            self._jobs.merges.drop_forecast()
        dials_only, bandwidth = self._network.dials_only, self._network.bandwidth
        for action in machine.poll(now, disk_failed=disk_failed, dials_only=dials_only, bandwidth=bandwidth):
            await self._carry_out(action)
        for done in waiting:
            done.set()

    async def _carry_out(self, action: actions.Action) -> None:
        ledger, log = self._store.ledger, self._runtime.log
        match action:
            case actions.Send(peer_id, message):
                self._sender.send(peer_id, message)
            case actions.Announce(records):
                self._sender.announce(records)
            case actions.Adopt(signed, ancestors, displaced):
                await self._disk.retry_write(self._checkpoints.adopt, signed, ancestors, displaced)
                self._jobs.merges.drop_forecast()
                self.stripes.move_to(signed.head)
                self._disk.wake_maintenance.set()
                log.info(
                    "adopted",
                    round=signed.head.round,
                    head=short(signed.head.id),
                    artifact=short(signed.head.weights.id),
                    authors=len({part.author for part in signed.head.contributions}),
                    proposer=short(signed.proposer),
                    **({"stripes": len(signed.head.stripes)} if signed.head.stripes else {}),
                )
                for join in signed.head.joins or ():
                    log.info("joined", branch=short(join.head), work=join.work)
            case actions.Amend(amendment):
                await self._disk.retry_write(ledger.add_amendment, amendment)
                self._network.set_revoked(ledger.revocations())
                changes = amendment.amendment.model_dump(
                    exclude_none=True, exclude={"version", "run", "after", "previous"}
                )
                log.info("amended", **changes)
            case actions.KeepDone(presence):
                await self._disk.retry_write(ledger.set_fact, _DONE, presence)
                log.info("learner done")
            case actions.LearnerOrders():
                self.orders = action
                self.wake_learner.set()
            case actions.Refused(peer_id, refusal):
                log.warning("refused", peer=short(peer_id), reason=refusal.reason, why=refusal.message)
            case actions.WorkLost(candidate, cause):
                log.warning(
                    "work lost", work=candidate.work, started_from_round=candidate.start.round, cause=cause
                )
            case actions.BranchNotJoined(head, refusal):
                log.warning(
                    "branch not joined", head=short(head.id), reason=refusal.reason, why=refusal.message
                )
            case actions.Deliver() | actions.ReduceJob() | actions.PrefetchJob() | actions.SuspectJob():
                self._runtime.spawn(self.stripes.run, action)
            case _:
                self._runtime.spawn(self._jobs.run, action)
