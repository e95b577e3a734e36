"""Signing records as this node."""

from collections.abc import Callable

from p2pd.core.keys import Key
from p2pd.core.membership import Credential
from p2pd.core.presence import Presence, SignedPresence
from p2pd.core.queued_runs import MemberNews, SignedMemberNews
from p2pd.core.records import Candidate, Head, SignedBranch, SignedCandidate, SignedHead
from p2pd.core.stripes import Intent, SignedIntent, SignedReduction, SignedSlicing, Slicing, StripeReduction
from p2pd.core.telemetry import Telemetry


class Signer:
    """Owns the node's key."""

    def __init__(self, key: Key, credential: Credential, name: Callable[[], str | None]) -> None:
        self.peer_id = credential.peer_id
        self.name = name  # what the node calls itself, which a reload may change
        self.telemetry: Callable[[], Telemetry | None] = Telemetry  # None if it is withheld
        self._key = key
        self._credential = credential

    def head(
        self,
        head: Head,
        candidates: tuple[SignedCandidate, ...] = (),
        passed_over: tuple[str, ...] = (),
        branches: tuple[SignedBranch, ...] = (),
        presences: tuple[SignedPresence, ...] = (),
        reductions: tuple[SignedReduction, ...] = (),
    ) -> SignedHead:
        return SignedHead.sign(
            head, self._key, self._credential, candidates, passed_over, branches, presences, reductions
        )

    def presence(self, presence: Presence) -> SignedPresence:
        signature = self._key.sign(presence.id)
        return SignedPresence(presence=presence, credential=self._credential, signature=signature)

    def intent(self, intent: Intent) -> SignedIntent:
        return SignedIntent(intent=intent, credential=self._credential, signature=self._key.sign(intent.id))

    def slicing(self, slicing: Slicing) -> SignedSlicing:
        return SignedSlicing(slicing=slicing, signature=self._key.sign(slicing.id))

    def reduction(self, reduction: StripeReduction) -> SignedReduction:
        signature = self._key.sign(reduction.id)
        return SignedReduction(reduction=reduction, credential=self._credential, signature=signature)

    def news(self, news: MemberNews) -> SignedMemberNews:
        return SignedMemberNews(news=news, credential=self._credential, signature=self._key.sign(news.id))

    def candidate(self, candidate: Candidate) -> SignedCandidate:
        return SignedCandidate.sign(candidate, self._key, self._credential)
