"""Runs the round machine against the real clock, ledger, network and learner."""

from functools import partial

import structlog
import trio

from p2pd.core.text import short
from p2pd.daemon.driver.jobs import Jobs
from p2pd.daemon.learner.session import LearnerLink
from p2pd.daemon.node import Node
from p2pd.rounds import actions
from p2pd.rounds.messages import Message, Status, Want

log = structlog.get_logger()


async def drive(node: Node, link: LearnerLink) -> None:
    run = await node.wait_for_run()
    machine, jobs, state = run.machine, Jobs(node, run), None
    async with trio.open_nursery() as nursery:
        while True:
            async with node.committing:
                machine.observe(disk_failed=node.disk.trouble is not None, dials_only=node.network.dials_only)
                for action in machine.poll(trio.current_time()):
                    if isinstance(action, actions.Job):
                        nursery.start_soon(jobs.do, action)
                    else:
                        await _carry_out(node, link, action)
                if forecast := jobs.forecast():
                    nursery.start_soon(jobs.merge_early, forecast)
            if machine.state != state:
                state = machine.state
                log.info("state", state=state)
            await node.news.wait(max(0.0, machine.wake_at - trio.current_time()))


async def _carry_out(node: Node, link: LearnerLink, action: actions.Action) -> None:
    ledger = node.store.ledger
    match action:
        case actions.Send(peer_id, Status() as status):
            node.network.send(peer_id, Message(name=node.settings.name, status=status).encode())
        case actions.Send(peer_id, Want() as want):
            node.network.send(peer_id, Message(want=want).encode())
        case actions.Announce(records):
            node.network.publish(Message(records=records).encode())
        case actions.Adopt(signed, ancestors):
            await node.disk.insist(partial(ledger.adopt, signed, ancestors))
            node.disk.chores.set()
            head = signed.head
            log.info(
                "adopted",
                round=head.round,
                head=short(head.id),
                artifact=short(head.weights.id),
                authors=len({part.author for part in head.contributions}),
                proposer=short(signed.proposer),
            )
        case actions.Amend(amendment):
            await node.disk.insist(partial(ledger.add_amendment, amendment))
            node.apply_revocations()
            log.info(
                "amended",
                **amendment.amendment.model_dump(exclude_none=True, exclude={"version", "run", "after"}),
            )
        case actions.LearnerOrders():
            link.direct(action)
        case actions.Refused(peer_id, refusal):
            log.warning("refused", peer=short(peer_id), reason=refusal.reason, why=refusal.message)
        case actions.Lost(candidate):
            link.forget_residual()
            log.warning("work lost", work=candidate.work, started_from_round=candidate.start.round)
