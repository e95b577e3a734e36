"""What a revoked node is given, so that it can tell the members that only it can reach."""

from p2pd.core.membership import Credential, Revocations
from p2pd.rounds.messages import Message, Records
from p2pd.store.ledger import Ledger

# They must fit a stranger's frame. A node that lacks even older ones reaches nobody who trains.
_MAX_AMENDMENTS = 64


def revocation_proof(ledger: Ledger, credential: Credential) -> bytes:
    """The amendments up to the one that revokes it, and nothing that the owner decided afterwards."""
    amendments = ledger.amendments()
    for count, signed in enumerate(amendments, 1):
        if Revocations().plus(signed.amendment.revoke_grant, signed.amendment.revoke_peer).cover(credential):
            return Message(records=Records(amendments=tuple(amendments[:count][-_MAX_AMENDMENTS:]))).encode()
    return b""
