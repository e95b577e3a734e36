"""What must hold when the soak is over. Each check gives its figures before it judges them."""

import json

from p2pd.core.home import Home
from p2pd.store import shared_memory
from p2pd.store.store import Store
from tests.harness import until

MIN_MERGED_SHARE = 0.99


def judge(fleet, first_loss):
    """Yields what there is to tell, and raises at the first check that fails."""
    fleet.close()
    started = [node for node in fleet.nodes if node.daemon]
    for node in started:
        node.stop()
    for run in ("1", "2"):
        yield from one_artifact_with_the_honest_work(fleet, run)
        yield from a_lower_loss(fleet.owner, run, first_loss)
    for node in fleet.sound:
        assert json.loads(node.cli("verify", "--json").stdout)["problems"] == []
    for node in started:
        assert "Traceback" not in node.log(), f"see {node.log_file}"
        assert not shared_memory.folder_of(Home(node.home)).exists(), f"{node.home.name} left shared memory"
    until(lambda: not any(host.pids() for host in fleet.hosts.values()), "every process to end", timeout_s=30)
    yield "Passed. `p2pd verify` is clean on every node, and no traceback, process or shared memory is left"


def one_artifact_with_the_honest_work(fleet, run):
    """Steps that a killed learner had not yet cut are in nobody's account, and so not in this share."""
    ends, cut, merged = set(), {}, {}
    for node in fleet.sound:
        with Store(Home(node.home).at_run(run)) as store:
            head = store.head_files("tip").signed.head  # which hashes the weights
            ends.add((head.round, head.id, head.weights.id))
            cut[node], merged[node] = store.ledger.own_work()
    assert len(ends) == 1, f"run {run} ends on several heads: {ends}"
    ((round_, _, artifact),) = ends
    yield f"Run {run}: {len(fleet.sound)} nodes hold artifact {artifact[:12]} at round {round_}"
    share = sum(merged.values()) / sum(cut.values())
    each = ", ".join(f"{node.home.name} {merged[node]} of {cut[node]}" for node in fleet.trainers)
    yield f"Run {run}: {share:.2%} of the honest work is merged: {each}"
    assert share >= MIN_MERGED_SHARE
    assert all(merged[node] for node in fleet.trainers)


def a_lower_loss(owner, run, first_loss):
    with Store(Home(owner.home).at_run(run)) as store:
        chain = list(store.ledger.chain(None))
    striped = sum(bool(entry.signed.head.stripes) for entry in chain)
    joined = sum(bool(entry.signed.head.joins) for entry in chain)
    yield f"Run {run}: {striped} heads are striped, and {joined} join a branch"
    loss = chain[-1].eval_loss
    assert loss is not None, f"the owner did not measure the last head of run {run}"
    yield f"Run {run}: the held-out loss is {loss:.3f}, and the base's is {first_loss:.3f}"
    assert loss < first_loss
