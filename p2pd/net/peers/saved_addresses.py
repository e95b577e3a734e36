"""The address book as the ledger keeps it. Commands read it, so it imports no libp2p."""

from typing import Annotated, Literal

from pydantic import Field

from p2pd.core.canonical import Record
from p2pd.core.network import Address, TcpAddress
from p2pd.net.frames import PeerRecord
from p2pd.store.ledger import Ledger

BOOK_FACT = "net.peers"
MAX_KNOWN = 1024


class KnownPeer(Record):
    record: PeerRecord
    met: bool = False  # this node has admitted it
    reached_at: TcpAddress | None = None  # may be missing from the record, as a forwarded port is

    @property
    def addresses(self) -> list[Address]:
        texts = dict.fromkeys(filter(None, (self.reached_at, *self.record.addresses)))
        return [Address.parse(text).of(self.record.peer_id) for text in texts]


class SavedBook(Record):
    version: Literal[1] = 1
    sequence: int = 0  # of this node's own record
    known: Annotated[tuple[KnownPeer, ...], Field(max_length=MAX_KNOWN)] = ()


def saved_book(ledger: Ledger) -> SavedBook:
    return ledger.fact(BOOK_FACT, SavedBook) or SavedBook()
