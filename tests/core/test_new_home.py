"""`init` and `join`, through the real command line."""

import tomllib
from pathlib import Path

import pytest

from p2pd.cli.home.ownership import instance_of
from p2pd.core import home as home_module
from p2pd.core.home import Home
from tests.harness import ROOT, p2pd

TINY = ROOT / "configs/tiny.toml"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_init_and_join_write_private_keys_and_absolute_paths_and_never_overwrite(tmp_path):
    (tmp_path / "my text.txt").write_text("words")
    p2pd("init", TINY, "--data", "my text.txt", "--devices", "cpu, CPU", "--home", "a", cwd=tmp_path)
    settings = tomllib.loads((tmp_path / "a/node.toml").read_text())
    assert (settings["data"], settings["devices"]) == (str(tmp_path / "my text.txt"), ["cpu", "cpu"])
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "a").glob("*.key")} == {0o600}

    token = p2pd("invite", "--home", tmp_path / "a").stdout
    assert len(token.split()) == 1
    joined = p2pd("join", "-", "--home", tmp_path / "b 2", input=token)
    assert f"Next: `p2pd run --home '{tmp_path}/b 2'`" in joined.stdout
    assert Home(tmp_path / "b 2").identity().run == Home(tmp_path / "a").identity().run
    assert not (tmp_path / "b 2/owner.key").exists()

    before = contents(tmp_path / "a")
    for command in (("init", TINY), ("join", token.strip())):
        again = p2pd(*command, "--home", tmp_path / "a", check=False)
        assert (again.returncode, "already in use" in again.stderr) == (2, True)
    assert contents(tmp_path / "a") == before

    damaged = p2pd("join", token.strip()[:-9], "--home", tmp_path / "c", check=False)
    assert (damaged.returncode, "token" in damaged.stderr) == (2, True)
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("absent.toml",), "Cannot read absent.toml"),
        (("lost-model.toml",), "`./no/such/folder`, which does not exist"),
        (("from-adapter.toml",), "no [adapter] table"),
        ((TINY, "--data", "absent.txt"), "absent.txt: No such file"),
        ((TINY, "--eval-data", "blank.txt"), "blank.txt is empty"),
        ((TINY, "--devices", "gpu0"), "cuda:0"),
        ((TINY, "--bootstrap", "nowhere"), "nowhere"),
        ((ROOT / "configs/own-code.toml", "--data", TINY), "no [model] table"),
    ],
)
def test_a_refused_init_leaves_nothing(tmp_path, arguments, words):
    (tmp_path / "blank.txt").write_text("\ufeff \r\n")
    (tmp_path / "lost-model.toml").write_text('name = "x"\n[model]\nsource = "./no/such/folder"')
    (tmp_path / "from-adapter.toml").write_text('name = "x"\n[model]\nsource = "tiny"\ncheckpoint = "."')
    (tmp_path / "adapter_config.json").write_text("{}")
    refused = p2pd("init", *arguments, "--home", "home", cwd=tmp_path, check=False)
    assert (refused.returncode, words in refused.stderr) == (2, True), refused.stderr
    assert len(refused.stderr.splitlines()) == 2
    assert not (tmp_path / "home").exists()


def test_a_folder_that_is_no_home(tmp_path):
    refused = p2pd("status", "--home", tmp_path, check=False)
    assert (refused.returncode, "p2pd init" in refused.stderr) == (2, True)


def test_home_before_the_verb_is_explained(tmp_path):
    refused = p2pd("--home", tmp_path, "status", check=False)
    assert (refused.returncode, "after the command" in refused.stderr) == (2, True)


def test_where_the_home_is(tmp_path, monkeypatch):
    service, own = tmp_path / "service", tmp_path / "state/p2pd"
    monkeypatch.setattr(home_module, "SERVICE_HOME", service)
    monkeypatch.setenv("XDG_STATE_HOME", str(own.parent))
    monkeypatch.setenv("P2PD_HOME", "/named")
    assert (str(Home.locate("/given").path), str(Home.locate().path)) == ("/given", "/named")
    monkeypatch.delenv("P2PD_HOME")
    assert Home.locate().path == own
    service.mkdir()
    assert Home.locate().path == service
    own.mkdir(parents=True)
    assert Home.locate().path == own


def test_which_unit_runs_a_home():
    homes = ("/var/lib/p2pd", "/var/lib/p2pd-gpu-1", "/var/lib/p2pdx", "/srv/p2pd")
    assert [instance_of(Home(Path(each))) for each in homes] == ["p2pd", "p2pd@gpu-1", None, None]
