"""Getting a message to any member, over a side link if it is no neighbour."""

from collections.abc import Callable

from p2pd.core.errors import P2pdError
from p2pd.core.text import short
from p2pd.daemon.driver.sender import MessageSender
from p2pd.daemon.runtime import Flag, Runtime
from p2pd.net.network import Network
from p2pd.rounds.messages import Records
from p2pd.rounds.stripe_messages import StripeMessage

MAX_DIALS = 64


class Courier:
    """Owns the dials under way."""

    def __init__(self, runtime: Runtime, me: str, network: Network, sender: MessageSender) -> None:
        self.to_self: Callable[[str, StripeMessage], None] = lambda peer_id, message: None
        self._runtime = runtime
        self._me = me
        self._network = network
        self._sender = sender
        self._dials: dict[str, Flag] = {}
        self._unreached: set[str] = set()  # each is logged once, though it is dialled with every status
        self._turns = runtime.semaphore(MAX_DIALS)

    async def send(self, peer_id: str, message: StripeMessage | Records) -> bool:
        """False if there is no way to that peer. True does not promise that it arrives."""
        if not await self.link(peer_id):
            return False
        self.reply(peer_id, message)
        return True

    def reply(self, peer_id: str, message: StripeMessage | Records) -> None:
        """Over the link that a question came by. If that is gone, the question comes again."""
        if peer_id != self._me:
            self._sender.send(peer_id, message)
        elif isinstance(message, StripeMessage):
            self.to_self(peer_id, message)

    async def link(self, peer_id: str) -> bool:
        if peer_id == self._me or self._network.is_linked(peer_id):
            return True
        if (dial := self._dials.get(peer_id)) is not None:
            await dial.wait()
            return self._network.is_linked(peer_id)
        self._dials[peer_id] = self._runtime.flag()
        try:
            async with self._turns:
                await self._network.link_aside(peer_id)
            self._unreached.discard(peer_id)
        except P2pdError as error:
            if peer_id not in self._unreached:
                log = self._runtime.log
                log.info("no side link", peer=short(peer_id), reason=error.reason, why=error.message)
            self._unreached.add(peer_id)
        finally:
            self._dials.pop(peer_id).set()
        return self._network.is_linked(peer_id)
