import re

import pytest

from tests.harness import p2pd


@pytest.mark.slow
def test_the_demo_learns_survives_its_founder_and_ends_on_one_artifact(tmp_path):
    shown = p2pd("demo", "--rounds", "6", "--home", tmp_path / "demo", timeout=500).stdout

    first, last = map(float, re.search(r"loss: (\S+) at first, (\S+) now", shown).groups())
    assert last < first - 0.5
    assert "is killed" in shown
    holders, artifacts = zip(*re.findall(r"node (\w) holds artifact (\w{64})", shown), strict=True)
    assert (holders, len(set(artifacts))) == (("b", "c", "d"), 1)
    assert not any("Traceback" in log.read_text() for log in (tmp_path / "demo").glob("*.log"))


def test_the_demo_refuses_a_text_too_short_to_share(tmp_path):
    (tmp_path / "short.txt").write_text("One line.")
    refused = p2pd("demo", "--data", tmp_path / "short.txt", check=False)
    assert (refused.returncode, "too short" in refused.stderr) == (2, True)
