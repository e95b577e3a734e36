"""The trainers that `min_peers` counts without a candidate: those that are done, or in a long step."""

from collections.abc import Iterable

from p2pd.core.presence import SignedPresence
from p2pd.core.recipe import Recipe
from p2pd.core.records import MAX_HEAD_CANDIDATES, Head
from p2pd.rounds.rules import Rules


def present(parent: Head, presences: Iterable[SignedPresence], rules: Rules) -> set[str]:
    """Who counts for a child of `parent` that has these presences, besides its authors."""
    found = {
        each.author for each in parent.counted.authors if each.is_done and not each.is_revoked(rules.revoked)
    }
    return found | {signed.presence.author for signed in presences if _says_more(signed, parent, rules)}


def quorum_of(recipe: Recipe, rules: Rules) -> set[str]:
    authors = {part.author for part in recipe.contributions}
    if len(authors) >= rules.min_peers:
        return authors
    return authors | present(recipe.parent, recipe.presences, rules)


def _says_more(signed: SignedPresence, parent: Head, rules: Rules) -> bool:
    """Than the parent's tally does."""
    presence = signed.presence
    if rules.revoked.cover(signed.credential) or not presence.is_current(parent.epoch, parent.round):
        return False
    counted = parent.counted.of(presence.author)
    if presence.done_at is None or counted is None:
        return True
    return counted.end <= presence.done_at and not counted.is_done


def _recency(signed: SignedPresence) -> tuple[int, int, int]:
    presence = signed.presence
    return presence.epoch, presence.round, -1 if presence.done_at is None else presence.done_at


class Presences:
    """Owns the latest presence of each author that has lately had one."""

    def __init__(self) -> None:
        self._latest: dict[str, SignedPresence] = {}

    def add(self, signed: SignedPresence) -> None:
        known = self._latest.get(signed.presence.author)
        if known is None or _recency(signed) > _recency(known):
            self._latest[signed.presence.author] = signed
        if len(self._latest) > MAX_HEAD_CANDIDATES:
            del self._latest[min(self._latest.values(), key=_recency).presence.author]

    def for_child_of(self, tip: Head, rules: Rules) -> tuple[SignedPresence, ...]:
        return tuple(signed for _, signed in sorted(self._latest.items()) if _says_more(signed, tip, rules))

    def to_pass_on(self, tip: Head, rules: Rules, own_id: str) -> tuple[SignedPresence, ...]:
        """Statuses repeat what is said only once. A presence in mid-step is said anew each round."""
        useful = self.for_child_of(tip, rules)
        return tuple(s for s in useful if s.presence.done_at is not None or s.presence.author == own_id)
