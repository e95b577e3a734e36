"""Checking everything that a home stores, from scratch. A daemon may be pruning meanwhile."""

from collections import deque
from dataclasses import dataclass, field

from p2pd.core.errors import Refusal
from p2pd.core.genesis import Genesis
from p2pd.core.home import Identity
from p2pd.core.manifest import Manifest
from p2pd.core.recipe import Recipe
from p2pd.core.records import SignedHead
from p2pd.core.text import short
from p2pd.rounds.validity import Validator
from p2pd.rounds.weighing import LOOKBACK, Context
from p2pd.store.ledger import Ledger
from p2pd.store.merging import Merger
from p2pd.store.replay import replay_line
from p2pd.store.store import Store


@dataclass
class Audit:
    artifacts: int = 0
    heads: int = 0
    recomputed: int = 0
    problems: list[str] = field(default_factory=list)


def audit(store: Store, identity: Identity) -> Audit:
    result, sound = Audit(), set()
    for artifact_id in store.artifacts.lengths():
        if store.artifacts.intact(artifact_id):
            sound.add(artifact_id)
        elif store.artifacts.has(artifact_id):
            store.artifacts.report_damage(artifact_id)
            result.problems.append(f"Artifact {artifact_id} is damaged.")
        result.artifacts += 1
    try:
        manifest, genesis = store.ledger.manifest(), store.ledger.genesis()
        if manifest and (manifest.membership, manifest.owner) != (identity.run, identity.owner):
            raise Refusal("wrong_run", "The manifest is not this run's.")
        if manifest and genesis:
            genesis.verify(manifest)
            _check_chain(store, manifest, genesis.genesis, sound, result)
    except Refusal as refusal:
        result.problems.append(f"The ledger holds a bad record ({refusal.reason}). {refusal.message}")
    return result


def _check_chain(store: Store, manifest: Manifest, genesis: Genesis, sound: set[str], result: Audit) -> None:
    validator, merger = Validator(manifest, genesis), Merger(store.artifacts, store.ledger)
    tip = store.ledger.tip()
    for amendment in store.ledger.amendments():
        amendment.verify(manifest)
        validator.amend(amendment.amendment)
    if tip is None:
        return
    # Walking back by id from one tip gives one chain, even if the daemon changes forks meanwhile.
    window: deque[SignedHead] = deque(store.ledger.ancestry(tip.signed.head.id, LOOKBACK + 1))
    while window:
        signed = window.popleft()
        if len(window) == LOOKBACK and (older := store.ledger.head(window[-1].head.parent)):
            window.append(older)
        try:
            signed.verify(manifest)
            _check_head(signed, list(window)[:LOOKBACK], validator, store.ledger)
            if window and not validator.opens_epoch(signed.head):
                result.recomputed += _recompute(Recipe.of(signed, window[0].head), signed, merger, sound)
        except Refusal as refusal:
            result.problems.append(
                f"Round {signed.head.round} is invalid ({refusal.reason}). {refusal.message}"
            )
        result.heads += 1
    _check_log(store, tip.signed, merger, sound, result)


def _check_log(store: Store, tip: SignedHead, merger: Merger, sound: set[str], result: Audit) -> None:
    """The tip must be on the disk, or follow from what is."""

    def is_usable(artifact_id: str) -> bool:
        return artifact_id in sound or store.artifacts.intact(artifact_id)  # it may have come since

    line = replay_line(store.ledger, tip, is_usable)
    try:
        # The first of these has been recomputed already, since its parent is durable.
        result.recomputed += max(0, len(list(merger.replay(line))) - 1)
    except Refusal as refusal:
        result.problems.append(f"The tip cannot be replayed ({refusal.reason}). {refusal.message}")
    except FileNotFoundError:
        return  # a checkpoint has been made meanwhile
    if not line and (now := store.ledger.tip()) and now.signed == tip:
        for ref in tip.head.artifacts:
            if not store.artifacts.has(ref.id):
                result.problems.append(f"The tip's artifact {short(ref.id)} is not held.")


def _check_head(
    signed: SignedHead, ancestors: list[SignedHead], validator: Validator, ledger: Ledger
) -> None:
    head = signed.head
    if ancestors and ancestors[0].head.id != head.parent:
        raise Refusal("broken_chain", "Its parent's record does not have its parent's id.")
    if not ancestors and (oldest := ledger.oldest()) and head.round > oldest.signed.head.round:
        raise Refusal("broken_chain", "Its parent's record is missing.")
    if validator.opens_epoch(head):
        return
    if head.round == 0 or validator.amendments.binding(head) is None:
        raise Refusal("not_the_owners", "It rests on nothing that the owner signed.")
    validator.check_signers(signed)
    opener = next((at for at, each in enumerate(ancestors) if validator.opens_epoch(each.head)), None)
    if opener is not None:
        validator.check_head(signed, Context(ancestors[: opener + 1]))
    elif len(ancestors) == LOOKBACK:  # a joiner that is still fetching history cannot judge its oldest heads
        validator.check_head(signed, Context(ancestors))


def _recompute(recipe: Recipe, signed: SignedHead, merger: Merger, sound: set[str]) -> bool:
    if not all(ref.id in sound for ref in recipe.inputs):
        return False
    try:
        found = merger.compute(recipe)
    except FileNotFoundError:
        return False
    if found != signed.head.artifacts:
        raise Refusal("wrong_merge", f"Its candidates merge to artifact {short(found[0].id)}.")
    return True
