"""What the founder's node does for a queued run before it has a genesis. Each step may be repeated."""

import structlog

from p2pd.core.errors import P2pdError
from p2pd.core.home import Home
from p2pd.core.records import Amendment, Head, SignedAmendment, SignedGenesis, SignedHead
from p2pd.core.text import short
from p2pd.rounds.amendment_tree import AmendmentTree, next_place
from p2pd.store.store import Store

log = structlog.get_logger()


def carry_revocations(home: Home, store: Store) -> None:
    """As amendments, since only those bear on which heads are valid."""
    ledger, manifest = store.ledger, store.ledger.manifest()
    assert manifest
    tree = AmendmentTree(manifest, (each.amendment for each in ledger.amendments()))
    every = ledger.revocations()
    changes = [{"revoke_grant": each} for each in sorted(every.grants - tree.rules.revoked.grants)]
    changes += [{"revoke_peer": each} for each in sorted(every.peers - tree.rules.revoked.peers)]
    for change in changes:
        amendment = Amendment.model_validate(next_place(manifest, tree.senior, None) | change)
        tree.add(amendment)
        ledger.add_amendment(
            SignedAmendment(amendment=amendment, signature=home.owner_key().sign(amendment.id))
        )


def found_from_earlier_head(home: Home, store: Store) -> None:
    """The genesis is the earlier run's with other weights, so no learner is needed, and no file is new."""
    manifest = store.ledger.manifest()
    assert manifest
    plan = store.runs.own().plan(manifest.id)
    if plan is None or plan.start is None:
        return
    with Store(home.at_run(str(plan.start.run))) as earlier:
        files = earlier.head_files(plan.start.head)
    head = files.signed.head
    if not store.artifacts.is_durable(head.weights.id):
        raise P2pdError("not_held", f"This node has not kept round {head.round} of run {plan.start.run}.")
    genesis = files.genesis.replace(run=manifest.id, weights=head.weights)
    first = SignedHead.sign(
        Head.first(genesis, manifest.version), home.node_key(), home.identity().credential
    )
    store.ledger.found(SignedGenesis(genesis=genesis, signature=home.owner_key().sign(genesis.id)), first)
    log.info("founded", run=short(manifest.id), from_run=plan.start.run, from_round=head.round)
