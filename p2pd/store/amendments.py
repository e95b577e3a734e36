"""Committing an amendment that was signed on this node, with the daemon up or down."""

from p2pd.core.errors import P2pdError
from p2pd.core.records import SignedAmendment, SignedHead
from p2pd.store.ledger import no_manifest
from p2pd.store.store import Store


def verify(store: Store, signed: SignedAmendment, rollback: SignedHead | None) -> None:
    if (manifest := store.ledger.manifest()) is None:
        raise no_manifest()
    signed.verify(manifest)
    if rollback:
        rollback.verify(manifest)


def commit(store: Store, signed: SignedAmendment, rollback: SignedHead | None) -> None:
    new, earlier = signed.amendment, [each.amendment for each in store.ledger.amendments()]
    before = [each for each in earlier if each.number == new.number - 1 and new.previous in (None, each.id)]
    rivals = [each for each in earlier if (each.number, each.previous) == (new.number, new.previous)]
    if rivals or (new.number > 1 and not before):
        raise P2pdError("amendment_raced", "Another amendment came first.", "Try again.")
    if signed.amendment.rollback != (rollback.head.id if rollback else None):
        raise P2pdError("bad_rollback", "The head is not the one that the amendment names.")
    if rollback and not store.keep_weights(rollback.head.weights):
        raise P2pdError("not_held", "That head was pruned a moment ago.", "Choose another from `p2pd heads`.")
    store.ledger.add_amendment(signed, rollback)
