"""The owner's amendments, and the rules as each of them left them.

They form one line, unless the owner's key was used on two nodes that had not heard from each other. Then
the senior line holds. Heads that were made under another stay valid, and no revocation is forgotten.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from p2pd.core.manifest import Manifest
from p2pd.core.membership import Revocations
from p2pd.core.records import Amendment, Head
from p2pd.rounds.rules import Rules

_RECENT = 4  # amendments


class AmendmentTree:
    """Owns every amendment that the node knows."""

    def __init__(self, manifest: Manifest, amendments: Iterable[Amendment] = ()) -> None:
        self.senior = self.rules = Rules.first(manifest)  # `rules` has the rival lines' revocations too
        self._line = [self.senior]  # protocol 1 has only one
        self._by_id: dict[str | None, Rules] = {None: self.senior}
        self._amendments: dict[str, Amendment] = {}
        self._rollbacks: dict[str, Rules] = {}
        self._revoked = Revocations()
        for amendment in amendments:
            self.add(amendment)

    def __len__(self) -> int:
        return len(self._amendments)

    def __contains__(self, amendment_id: str | None) -> bool:
        return amendment_id in self._by_id

    def add(self, amendment: Amendment) -> bool:
        """Returns False unless it is new, and follows one that is known."""
        chained = self.senior.protocol.chains_amendments
        before = self._by_id.get(amendment.previous) if chained else self.senior
        if amendment.id in self or before is None or amendment.number != before.amendments + 1:
            return False
        rules = self._by_id[amendment.id] = before.amended(amendment)
        self._amendments[amendment.id] = amendment
        self._line.append(rules)
        if amendment.rollback:
            self._rollbacks[amendment.rollback] = rules
        self._revoked = self._revoked.plus(amendment.revoke_grant, amendment.revoke_peer)
        self.senior = max(self.senior, rules, key=lambda each: each.seniority)
        self.rules = replace(self.senior, revoked=self._revoked)
        return True

    def is_rollback(self, head: Head) -> bool:
        return head.id in self._rollbacks

    def binding(self, head: Head) -> Rules | None:
        """The rules that a head was made under, if its amendments are known."""
        if head.id in self._rollbacks:
            return self._rollbacks[head.id]
        if not self.senior.protocol.chains_amendments:
            return self._line[head.amendments] if head.amendments < len(self._line) else None
        rules = self._by_id.get(head.last_amendment)
        return rules if rules and rules.amendments == head.amendments else None

    def overruled(self) -> tuple[Amendment, ...]:
        """The recent ones of rival lines, until a later amendment has set the same things again."""
        if len(self) == self.senior.amendments:
            return ()
        rivals, line, last = dict(self._amendments), [], self.senior.last_amendment
        while last:
            line.append(rivals.pop(last))
            last = line[-1].previous
        return tuple(
            each
            for each in rivals.values()
            if each.number + _RECENT > len(line)
            and not any(later.number > each.number and _sets(later) >= _sets(each) for later in line)
        )


def next_place(manifest: Manifest, rules: Rules, tip: Head | None) -> dict[str, Any]:
    """The fields that make an amendment the one after those of `rules`."""
    return {
        "version": manifest.version,
        "run": manifest.id,
        "number": rules.amendments + 1,
        "after": tip.id if tip else manifest.id,
        "previous": rules.last_amendment if rules.protocol.chains_amendments else None,
    }


def _sets(amendment: Amendment) -> set[str]:
    return set(amendment.model_dump(exclude_none=True)) - {"previous"}
