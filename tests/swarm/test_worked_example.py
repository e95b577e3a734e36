"""Two attached torch scripts, and numbers that can be checked by hand."""

import pytest
from safetensors.numpy import load_file

from tests.harness import PATIENCE_S, finish

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, time, torch, p2pd

move, work, width = float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
model = torch.nn.Linear(width, 2)
for home in sys.argv[4:]:
    for weight in model.parameters():
        torch.nn.init.constant_(weight, 10)
    with p2pd.attach(model, home=home) as swarm:
        with torch.no_grad():
            for weight in model.parameters():
                weight += move
        swarm.step(work=work)
        while not swarm.finished:
            time.sleep(0.02)
            swarm.step(work=0)
    print("holds", {value for weight in model.parameters() for value in weight.flatten().tolist()})
"""


def test_plus_2_at_work_1_and_plus_8_at_work_3(cluster):
    expected, runs = {1.0: 16.5, 0.25: 11.625}, []
    for root_ema in expected:
        owner = cluster.found(
            rounds={"window": "0.5s", "count": 1, "min_peers": 2},
            merge={"root_ema": root_ema, "momentum": 0.0, "codec": "fp32"},
        ).start()
        runs.append((owner, cluster.join(token=owner.cli("invite").stdout.strip()).start()))
    owners, joiners = zip(*runs, strict=True)

    scripts = [
        nodes[0].spawn("-c", SCRIPT, move, work, 3, *(node.home for node in nodes))
        for nodes, move, work in ((owners, 2, 1), (joiners, 8, 3))
    ]

    assert [script.wait(PATIENCE_S) for script in scripts] == [0, 0], owners[0].log() + joiners[0].log()
    for nodes, value in zip(runs, expected.values(), strict=True):
        artifact = finish(nodes)["artifact"]
        for node in nodes:
            assert {x for each in load_file(node.artifact_file(artifact)).values() for x in each.flat} == {
                value
            }
    for node in runs[0]:
        said = [line for line in node.log().splitlines() if line.startswith("holds")]
        assert said == ["holds {16.5}", "holds {11.625}"]

    with (cluster.folder / "refusal").open("w+") as errors:
        wider = joiners[0].spawn("-c", SCRIPT, 0, 1, 5, joiners[0].home, stderr=errors)
        assert wider.wait(PATIENCE_S) != 0
        errors.seek(0)
        refusal = errors.read().splitlines()[-1]
    assert all(part in refusal for part in ("weight", "[2, 5]", "[2, 3]")), refusal
