"""Whether a record obeys the run's rules. Signatures and tensor contents are the daemon's to check.

A verdict depends on the record, its ancestors, the manifest and the amendments, and never on what else
a node has seen.
"""

from collections.abc import Sequence

from pydantic import ValidationError

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.genesis import Genesis
from p2pd.core.manifest import Manifest
from p2pd.core.membership import Revocations
from p2pd.core.recipe import Recipe
from p2pd.core.records import MAX_TOTAL, Amendment, Candidate, Head, SignedHead
from p2pd.core.tally import MAX_AUTHORS, Tally
from p2pd.core.text import short
from p2pd.rounds.amendment_tree import AmendmentTree
from p2pd.rounds.presences import quorum_of
from p2pd.rounds.reductions import check_reductions
from p2pd.rounds.rules import Rules
from p2pd.rounds.seating import most_stripes
from p2pd.rounds.weighing import Context, weigh
from p2pd.tensors.exchange import max_bytes

_STRIPE_HEADER_BYTES = 1024


class Validator:
    """Owns the amendments, and gives verdicts under those."""

    def __init__(self, manifest: Manifest, genesis: Genesis) -> None:
        self.amendments = AmendmentTree(manifest)
        self.max_delta_bytes = max_bytes(genesis.exchanged, manifest.settings.merge.codec)
        self.stripe_above = manifest.settings.merge.stripe_above
        self.most_stripes = most_stripes(genesis)
        self._max_head_bytes = max_bytes(genesis.exchanged, "fp32")
        self._genesis = genesis
        self._first = Head.first(genesis, manifest.version).id
        self._has_momentum = manifest.settings.merge.momentum > 0

    @property
    def rules(self) -> Rules:
        """Under every amendment known."""
        return self.amendments.rules

    def amend(self, amendment: Amendment) -> bool:
        return self.amendments.add(amendment)

    def rules_of(self, head: Head) -> Rules:
        rules = self.amendments.binding(head)
        assert rules, "no head is learnt before its amendments"
        return rules

    def opens_epoch(self, head: Head) -> bool:
        """The owner vouches for these heads, so nothing before them matters."""
        return head.id == self._first or self.amendments.is_rollback(head)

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

    def stripes_fit(self, stripes: Sequence[ArtifactRef]) -> bool:
        most_bytes = (
            2 * self._max_head_bytes + len(stripes) * _STRIPE_HEADER_BYTES
        )  # a lone value has a scale
        return len(stripes) <= self.most_stripes and sum(ref.length for ref in stripes) <= most_bytes

    def screen_branch(self, branch: Head, epoch: int, tally: Tally, revoked: Revocations) -> None:
        """For joining it to a chain in that epoch, which has counted `tally`."""
        if branch.epoch != epoch:
            raise Refusal("old_epoch", f"Branch {short(branch.id)} is from before a rollback.")
        self._check_artifacts(branch)
        beyond = branch.counted.work_beyond(tally)
        for each in branch.counted.authors:
            if each.author in beyond and each.is_revoked(revoked):
                raise Refusal(
                    "revoked_branch",
                    f"Branch {short(branch.id)} holds work of {short(each.author)}, who has been revoked.",
                )

    def check_signers(self, signed: SignedHead) -> None:
        """Credentials and reductions are outside a head's id, so this condemns one copy, not the head."""
        if self.opens_epoch(signed.head):
            return
        revoked = self.rules_of(signed.head).revoked
        more = signed.branches or (), signed.presences or (), signed.reductions or ()
        for group in ([signed], signed.candidates, *more):
            for each in group:
                if revoked.cover(credential := each.credential):
                    raise Refusal(
                        "revoked", f"It involves {short(credential.peer_id)}, who had been revoked."
                    )
        check_reductions(signed)

    def check_head(self, signed: SignedHead, context: Context) -> None:
        """For any head that does not open an epoch."""
        head, parent = signed.head, context.parent
        rules = self.rules_of(head)
        if (head.epoch, head.round) != (parent.epoch, parent.round + 1) or head.epoch > len(rules.rollbacks):
            raise Refusal("bad_round", "Its epoch and round do not follow its parent's.")
        if max(head.work, head.round) >= MAX_TOTAL:
            raise Refusal("too_large", "Its round or its total work is beyond any run's.")
        # Rival amendments may name one rollback, and then either is its own.
        if rules.seniority < self.rules_of(parent).seniority and parent.id not in rules.rollbacks:
            raise Refusal("bad_round", "It ignores an amendment that its parent obeyed.")
        if rules.reached(parent):
            end = rules.budget.text if rules.ends_after is None else "its parent, by the owner's word"
            raise Refusal("past_count", f"The run ends at {end}.")
        self._check_artifacts(head)
        candidates = [each.candidate for each in signed.candidates]
        for candidate in candidates:
            self.screen(candidate)
            if obstacle := context.obstacle(candidate):
                raise Refusal(obstacle, f"Candidate {short(candidate.id)} may not join round {head.round}.")
        recipe = Recipe.of(signed, parent)
        if not candidates:
            raise Refusal("too_few_peers", "It has no author.")
        if weigh(context, candidates, rules).contributions != head.contributions:
            raise Refusal("wrong_weighing", "Its weights do not follow from its candidates.")
        try:
            self._check_figures(head, recipe, rules)
        except ValidationError:
            raise Refusal(
                "too_large", f"It counts more than {MAX_AUTHORS} authors, or too much work."
            ) from None
        if (quorum := len(quorum_of(recipe, rules))) < rules.min_peers:
            raise Refusal("too_few_peers", f"It has {quorum} authors, and needs {rules.min_peers}.")

    def _check_artifacts(self, head: Head) -> None:
        if (head.momentum is not None) != self._has_momentum:
            raise Refusal("bad_momentum", "Whether it has a momentum contradicts the manifest.")
        if any(ref.length > self._max_head_bytes for ref in head.artifacts):
            raise Refusal("too_large", "Its artifacts are larger than the model.")
        if head.stripes and self.stripe_above is None:
            raise Refusal("bad_reductions", "It has stripes, and this run has no striped rounds.")
        if head.stripes and not self.stripes_fit([stripe.artifact for stripe in head.stripes]):
            raise Refusal("too_large", "Its stripes are more, or larger, than the model allows.")

    def _check_figures(self, head: Head, recipe: Recipe, rules: Rules) -> None:
        for branch in recipe.branches:
            self.screen_branch(branch.head, head.epoch, recipe.parent.counted, rules.revoked)
        if head.work != recipe.work:
            raise Refusal("wrong_weighing", "Its total work does not follow from its candidates.")
        for name, figure in recipe.figures().items():
            if getattr(head, name) != figure:
                raise Refusal(
                    "wrong_figures", f"Its `{name}` does not follow from its parent and candidates."
                )
