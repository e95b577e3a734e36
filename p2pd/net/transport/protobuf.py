"""The frames of libp2p's own small protocols: relay, hole punching and identify."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from multiaddr import Multiaddr

from p2pd.core.errors import Refusal
from p2pd.core.network import Address
from p2pd.net.transport.connection import Stream

MAX_PROTOBUF_BYTES = 4096

MessageT = TypeVar("MessageT", bound=Message)


async def send_message(stream: Stream, message: Message) -> None:
    await stream.send(message.SerializeToString())


async def receive_message(stream: Stream, kind: type[MessageT]) -> MessageT:
    try:
        return kind.FromString(await stream.receive(MAX_PROTOBUF_BYTES))
    except DecodeError:
        raise Refusal("malformed", f"Not a valid {kind.__name__}.") from None


def address_bytes(address: Address) -> bytes:
    return bytes(Multiaddr(f"/{address.family}/{address.host}/tcp/{address.port}").to_bytes())


def read_address(data: bytes) -> Address:
    """An IP address and a TCP port, and nothing else."""
    try:
        address = Address.parse(str(Multiaddr(data)))
        if address.is_dialable and not (address.is_name or address.web or address.peer_id):
            return address
    except Exception:  # noqa: BLE001 (whatever the peer's bytes made the library raise)
        pass
    raise Refusal("malformed", "Not an IP address with a TCP port.")
