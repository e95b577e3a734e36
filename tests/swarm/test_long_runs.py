"""A run of very many rounds: what the ledger keeps, and what a newcomer fetches."""

import pytest

from p2pd.core.home import Home
from p2pd.store import compaction
from p2pd.store.store import Store
from tests import long_chain
from tests.harness import until

pytestmark = pytest.mark.slow


def rounds_on_record(node):
    with Store(Home(node.home)) as store:
        return [entry.signed.head.round for entry in store.ledger.chain()]


def test_old_heads_are_thinned_and_everything_else_goes_on(cluster, monkeypatch, tmp_path):
    node = long_chain.founded(cluster)
    monkeypatch.setattr(compaction, "WHOLE_ROUNDS", 100)
    monkeypatch.setattr(compaction, "SAMPLES", 10)
    long_chain.extend(node, 90)
    with Store(Home(node.home)) as store:
        pinned, best, measured = (store.find_head(name).head.id for name in ("21", "22", "77"))
        store.ledger.set_pinned(pinned, True)
        store.ledger.set_eval_loss(best, 1.0)
        store.ledger.set_eval_loss(measured, 2.0)
    long_chain.extend(node, 700)

    assert rounds_on_record(node) == [0, 21, 22, 77, *range(128, 600, 64), *range(600, 701)]
    node.start().learn()
    status = node.wait_round(702)
    assert status["best_round"] == 22 and status["work"]["merged"] > 700 * long_chain.WORK
    node.cli("verify")
    node.cli("report", tmp_path / "page.html")
    assert "heads that this node has on record" in (tmp_path / "page.html").read_text()
    assert "thinned" in node.cli("export", tmp_path / "out", "--head", 23, check=False).stderr


def test_a_newcomer_fetches_only_the_latest_records(cluster):
    owner, last = long_chain.founded(cluster), compaction.FETCHED_ROUNDS + 200
    long_chain.extend(owner, last)
    owner.start()
    newcomer = cluster.join().start()
    newcomer.wait_round(last)
    until(lambda: len(rounds_on_record(newcomer)) > compaction.FETCHED_ROUNDS, "the history")
    newcomer.learn()
    for node in (owner, newcomer):
        node.wait_round(last + 10)

    assert rounds_on_record(newcomer)[0] > 100
    newcomer.cli("verify")
