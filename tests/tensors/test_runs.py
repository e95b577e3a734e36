"""The file commands on the heads of real runs, and a run that starts from their output."""

import json

import numpy as np
import pytest

from p2pd import weights
from tests.harness import finish, p2pd
from tests.tensors.support import contents

pytestmark = pytest.mark.slow


def test_a_head_is_inspected_and_exported_as_a_serving_head(cluster, tmp_path):
    node = cluster.found(rounds={"window": "0.2s", "count": 2}).start()
    node.learn()
    finish([node])
    _, first, last = node.heads()

    report = json.loads(node.cli("inspect", "tip", "--json").stdout)
    assert (report["head"], report["artifacts"][0]["id"]) == (last["head"], last["artifact"])
    node.stop()

    full = weights.load(node.home / "store/artifacts" / first["artifact"])["w"]
    node.cli(
        "export", tmp_path / "out", "--head", first["head"][:12], "--format", "bpk", "--precision", "half"
    )
    file = tmp_path / "out/model.bpk"
    assert contents(weights.load(file)) == contents({"w": full.astype(np.float16)})
    report = json.loads(p2pd("inspect", tmp_path / "out", "--json").stdout)
    assert (report["artifacts"][0]["kind"], report["precision"]) == ("serving_head", "half")
    assert report["metadata"] == {"head": first["head"], "round": "1"}

    [change] = json.loads(node.cli("inspect", "1", file, "--json").stdout)["changes"]
    assert change["largest"] == np.abs(full - full.astype(np.float16).astype(float)).max()
