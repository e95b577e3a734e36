"""Signing records as this node."""

from p2pd.core.keys import Key
from p2pd.core.membership import Credential
from p2pd.core.records import Candidate, Head, SignedCandidate, SignedHead


class Signer:
    """Owns the node's key."""

    def __init__(self, key: Key, credential: Credential) -> None:
        self.peer_id = credential.peer_id
        self._key = key
        self._credential = credential

    def head(
        self, head: Head, candidates: tuple[SignedCandidate, ...] = (), passed_over: tuple[str, ...] = ()
    ) -> SignedHead:
        return SignedHead.sign(head, self._key, self._credential, candidates, passed_over)

    def candidate(self, candidate: Candidate) -> SignedCandidate:
        return SignedCandidate.sign(candidate, self._key, self._credential)
