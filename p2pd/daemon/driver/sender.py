"""Putting the machine's messages on the wire."""

from p2pd.daemon.settings import LiveSettings
from p2pd.net.network import Network
from p2pd.rounds.messages import Message, Records, Status, Want
from p2pd.rounds.stripe_messages import StripeMessage


class MessageSender:
    """Owns the encoding of what the driver sends."""

    def __init__(self, network: Network, settings: LiveSettings) -> None:
        self._network = network
        self._settings = settings

    def send(self, peer_id: str, part: Status | Want | Records | StripeMessage) -> None:
        match part:
            case Status():
                message = Message(name=self._settings.current.name, status=part)
            case Want():
                message = Message(want=part)
            case Records():
                message = Message(records=part)
            case StripeMessage():
                message = Message(stripes=part)
        self._network.send(peer_id, message.encode())

    def announce(self, records: Records) -> None:
        self._network.publish(Message(records=records).encode())
