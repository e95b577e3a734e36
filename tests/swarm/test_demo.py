import json
import re

import pytest

from tests.harness import p2pd


def demo(folder, *options):
    """What it prints, once it has ended on one artifact with nothing wrong in any log."""
    shown = p2pd("demo", "--nodes", 2, *options, "--home", folder, timeout=500).stdout
    holders, artifacts = zip(*re.findall(r"node (\w+) .* artifact (\w{64})", shown), strict=True)
    assert (holders, set(artifacts)) == (("a", "b", "new"), {heads(folder / "new")[-1]["artifact"]})
    assert not any("Traceback" in log.read_text() for log in folder.glob("*.log"))
    return shown


def heads(home):
    return json.loads(p2pd("heads", "--offline", "--json", "--home", home).stdout)


def result(shown, name):
    steps, loss, moved = re.search(rf"^{name} +(\d+) +(\S+) +(.+)$", shown, re.MULTILINE).groups()
    return int(steps), float(loss), moved


@pytest.mark.slow
def test_the_demo_compares_a_swarm_with_one_node_and_ends_on_one_artifact(tmp_path):
    shown = demo(tmp_path, "--steps", 40)

    swarm, lone = heads(tmp_path / "a"), heads(tmp_path / "alone")
    assert swarm[0]["artifact"] == lone[0]["artifact"]
    assert lone[-1]["work"] >= swarm[-1]["work"] / 2
    for name, chain, nodes in (("1 node", lone, 1), ("2 nodes", swarm, 2)):
        steps, loss, moved = result(shown, name)
        assert steps == round(chain[-1]["work"] / (nodes * 4 * 64)) >= 40
        assert loss == pytest.approx(chain[-1]["eval_loss"], abs=1e-3)
        assert loss < chain[0]["eval_loss"] - 0.5
        assert (moved == "0 B") == (nodes == 1)

    def paragraphs(*names):
        return sorted(
            line for name in names for line in (tmp_path / f"{name}.jsonl").read_text().splitlines()
        )

    assert paragraphs("a", "b") == paragraphs("all")
    assert set(paragraphs("all")).isdisjoint(paragraphs("held-out"))


@pytest.mark.slow
@pytest.mark.long
def test_the_demo_ends_at_a_round_if_it_is_asked_to(tmp_path):
    demo(tmp_path, "--rounds", 3, "--window", "1s", "--lora")
    assert heads(tmp_path / "b")[-1]["round"] == 3


def test_the_demo_refuses_a_text_too_short_to_share(tmp_path):
    (tmp_path / "short.txt").write_text("One line.")
    refused = p2pd("demo", "--data", tmp_path / "short.txt", check=False)
    assert (refused.returncode, "too short" in refused.stderr) == (2, True)
