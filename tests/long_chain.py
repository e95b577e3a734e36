"""A home whose run has gone on for very many rounds, made without waiting for them."""

import numpy as np

from p2pd import weights
from p2pd.core.home import Home
from p2pd.core.recipe import Recipe
from p2pd.core.records import Candidate
from p2pd.daemon.signer import Signer
from p2pd.rounds.rules import Rules
from p2pd.rounds.weighing import LOOKBACK, Context, weigh
from p2pd.store.store import Store
from p2pd.tensors.exchange import describe, encode_delta
from tests.harness import PATIENCE_S

WORK = 10
_BATCH = 100


def founded(cluster):
    """A stopped node at round 0. Its run has no momentum, so a delta of zeros leaves the weights alone."""
    node = cluster.found(rounds={"window": "0.2s"}, merge={"momentum": 0.0}).start()
    assert node.learn("--rounds", 0).wait(PATIENCE_S) == 0
    node.stop()
    return node


def _zero_delta(store):
    manifest, genesis = store.ledger.run
    zeros = {spec.path: np.zeros(spec.shape, np.float32) for spec in genesis.exchanged}
    with store.artifacts.draft() as cut, store.artifacts.draft() as out, store.artifacts.draft() as rest:
        cut.write_bytes(weights.to_bytes(zeros))
        codec = manifest.settings.merge.codec
        encode_delta(cut, out, genesis.exchanged, codec, residual_in=None, residual_out=rest)
        descriptor = describe(out, kind="delta", schema_hash=genesis.schema_hash)
        store.artifacts.add(out, descriptor)
    return descriptor.ref


def extend(node, to_round):
    """Add signed and valid heads, and compact the ledger as the daemon would."""
    home = Home(node.home)
    signer = Signer(home.node_key(), home.identity().credential, lambda: None)
    with Store(home) as store:
        ledger, delta = store.ledger, _zero_delta(store)
        manifest, genesis = ledger.run
        rules, line = Rules.first(manifest), ledger.ancestry(ledger.tip().signed.head.id, LOOKBACK)
        while (parent := line[0].head).round < to_round:
            candidate = Candidate(
                version=manifest.version,
                run=genesis.run,
                author=signer.peer_id,
                attach_id="0" * 16,
                sequence=parent.round,
                start=parent.start,
                work=WORK,
                norm=0.0,
                schema_hash=genesis.schema_hash,
                layout_hash=genesis.layout_hash,
                delta=delta,
                offset=parent.work,
            )
            cuts = (signer.candidate(candidate),)
            contributions = weigh(Context(line[:LOOKBACK]), [candidate], rules).contributions
            line.insert(0, signer.head(Recipe(parent, contributions, cuts).head(parent.weights), cuts))
            if line[0].head.round % _BATCH == 0 or line[0].head.round == to_round:
                ledger.add_candidate(cuts[0])
                ledger.adopt(line[0], tuple(line[1:]))
                ledger.compact()
                del line[LOOKBACK:]
