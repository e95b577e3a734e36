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


def test_a_run_starts_from_an_adapter_in_another_format(cluster, tmp_path):
    rng = np.random.default_rng(0)
    adapter = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{leaf}.weight": rng.random(shape, "f4")
        for layer in range(2)
        for leaf, shape in (("A", (2, 64)), ("B", (64, 2)))
    }
    file = weights.save(adapter, tmp_path / "adapter.bpk")
    node = cluster.found(
        model={"source": "tiny", "checkpoint": file.name}, adapter={"rank": 2, "targets": ["q_proj"]}
    )
    node.start().wait_round(0)
    assert node.cli("inspect", "0", file).stdout == "All 4 tensors are identical.\n"
