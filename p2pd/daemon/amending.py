"""Taking an amendment from the owner's command line."""

import trio

from p2pd.control.messages import Done, SubmitAmendment
from p2pd.control.server import ControlConnection
from p2pd.daemon.node import Node
from p2pd.rounds.messages import Message, Records
from p2pd.store.amendments import commit


async def submit(node: Node, request: SubmitAmendment, _connection: ControlConnection) -> Done:
    async with node.committing, node.disk.mint():
        await trio.to_thread.run_sync(commit, node.store, request.amendment, request.rollback)
        if node.run:
            node.run.machine.amend(trio.current_time(), request.amendment, request.rollback)
    node.apply_revocations()
    node.network.publish(Message(records=Records(amendments=(request.amendment,))).encode())
    node.news.set()
    return Done()
