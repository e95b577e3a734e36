"""Release 0.1.0 beside a run that it cannot join."""

import pytest

from tests.harness import PATIENCE_S, finish
from tests.mixed_releases.releases import CHECKOUT
from tests.mixed_releases.test_attach import SCRIPT, train_on
from tests.releases.test_releases import contents

pytestmark = pytest.mark.slow


def test_it_refuses_the_token_at_once_and_names_the_remedy(cluster, old):
    token = cluster.found().cli("invite").stdout.strip()
    joiner = cluster.node()
    done = old.cli(joiner, "join", token, check=False)

    assert (done.returncode, "Install the release of p2pd that the owner runs" in done.stderr) == (2, True)
    assert not joiner.home.exists()


def test_it_refuses_a_founders_home_and_a_joiners_untouched(cluster, old, tmp_path):
    owner = cluster.found(rounds={"window": "0.1s", "count": 1}).start()
    learner = owner.learn()
    finish([owner])
    learner.wait(PATIENCE_S)
    joiner = cluster.join()  # has no record yet by which to tell its protocol
    owner.stop()

    owners_commands = (
        ("verify",),
        ("invite",),
        ("pin", 1),
        ("amend", "--count", 9),
        ("export", tmp_path / "out"),
    )
    for node, commands in ((owner, [("run",), *owners_commands]), (joiner, [("run",)])):
        before = contents(node.home)
        for words in commands:
            done = old.cli(node, *words, check=False)
            assert done.returncode == 2, (words, done.stderr)
            assert "has format 2" in done.stderr and "Upgrade p2pd" in done.stderr
        assert contents(node.home) == before


def test_its_library_and_commands_work_with_the_default_settings(cluster, old, tmp_path):
    node = cluster.found(rounds={}).start()
    script = old.take_over(node).spawn(SCRIPT, node.home, tmp_path)
    CHECKOUT.take_over(node)
    train_on(node, script)
    assert old.json(node, "status")["timing"]["window_s"] < 60
    node.cli("amend", "--work", 10 * node.status()["work"]["cut"])

    assert script.wait(PATIENCE_S) == 0, node.log()
    assert node.events("learner does not whiten")
