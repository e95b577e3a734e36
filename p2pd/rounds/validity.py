"""Whether a record obeys the run's rules. Signatures and tensor contents are the daemon's to check.

A verdict depends on the record, its ancestors, the manifest and the amendments, and never on what else
a node has seen.
"""

from p2pd.core.errors import Refusal
from p2pd.core.genesis import Genesis
from p2pd.core.manifest import Manifest
from p2pd.core.recipe import Recipe
from p2pd.core.records import MAX_TOTAL, Amendment, Candidate, Head, SignedHead
from p2pd.core.text import short
from p2pd.rounds.rules import Rules
from p2pd.rounds.weighing import Context, weigh
from p2pd.tensors.exchange import max_bytes


class Validator:
    """Owns the rules as each amendment left them, and gives verdicts under those."""

    def __init__(self, manifest: Manifest, genesis: Genesis) -> None:
        self._genesis = genesis
        self._first = Head.first(genesis, manifest.version).id
        self._has_momentum = manifest.settings.merge.momentum > 0
        self.max_delta_bytes = max_bytes(genesis.exchanged, manifest.settings.merge.codec)
        self._max_head_bytes = max_bytes(genesis.exchanged, "fp32")
        self._rules = [Rules.first(manifest)]

    @property
    def rules(self) -> Rules:
        """Under every amendment known."""
        return self._rules[-1]

    def amend(self, amendment: Amendment) -> bool:
        """Take the next amendment in order. Returns False for any other."""
        if amendment.number != len(self._rules):
            return False
        self._rules.append(self.rules.amended(amendment))
        return True

    def opens_epoch(self, head: Head) -> bool:
        """The owner vouches for these heads, so nothing before them matters."""
        return head.id == self._first or head.id in self.rules.rollbacks

    def screen(self, candidate: Candidate) -> None:
        for name in ("schema_hash", "layout_hash"):
            theirs, ours = getattr(candidate, name), getattr(self._genesis, name)
            if theirs != ours:
                what = name.replace("_", " ")
                raise Refusal(name, f"Its {what} is {short(theirs)}, and the genesis has {short(ours)}.")
        if candidate.delta.length > self.max_delta_bytes:
            raise Refusal(
                "too_large",
                f"Its delta has {candidate.delta.length} bytes; at most {self.max_delta_bytes} fit.",
            )

    def check_signers(self, signed: SignedHead) -> None:
        """Credentials are outside a head's id, so this condemns one copy of a head, not the head."""
        if self.opens_epoch(signed.head):
            return
        rules = self._rules[signed.head.amendments]
        for credential in (signed.credential, *(each.credential for each in signed.candidates)):
            if rules.revoked.cover(credential):
                raise Refusal("revoked", f"It involves {short(credential.peer_id)}, who had been revoked.")

    def check_head(self, signed: SignedHead, context: Context) -> None:
        """For any head that does not open an epoch."""
        head, parent = signed.head, context.parent
        rules = self._rules[head.amendments]
        if (head.epoch, head.round) != (parent.epoch, parent.round + 1) or head.epoch > len(rules.rollbacks):
            raise Refusal("bad_round", "Its epoch and round do not follow its parent's.")
        if max(head.work, head.round) >= MAX_TOTAL:
            raise Refusal("too_large", "Its round or its total work is beyond any run's.")
        if head.amendments < parent.amendments:
            raise Refusal("bad_round", "It ignores an amendment that its parent obeyed.")
        if rules.reached(parent):
            raise Refusal("past_count", f"The run ends at {rules.budget.text}.")
        if (head.momentum is not None) != self._has_momentum:
            raise Refusal("bad_momentum", "Whether it has a momentum contradicts the manifest.")
        if any(ref.length > self._max_head_bytes for ref in head.artifacts):
            raise Refusal("too_large", "Its artifacts are larger than the model.")
        candidates = [each.candidate for each in signed.candidates]
        for candidate in candidates:
            self.screen(candidate)
            if obstacle := context.obstacle(candidate):
                raise Refusal(obstacle, f"Candidate {short(candidate.id)} may not join round {head.round}.")
        weighing = weigh(context, candidates)
        if weighing.contributions != head.contributions or head.work != parent.work + weighing.work:
            raise Refusal(
                "wrong_weighing", "Its weights or its total work do not follow from its candidates."
            )
        recipe = Recipe.of(signed, parent)
        if (head.clock_s, head.passes) != (recipe.clock_s, recipe.passes):
            raise Refusal("wrong_progress", "Its clock or its passes do not follow from its candidates.")
        if weighing.authors < rules.min_peers:
            raise Refusal("too_few_peers", f"It has {weighing.authors} authors, and needs {rules.min_peers}.")
