"""run.toml and node.toml, as people write and mistype them."""

import re
from pathlib import Path

import pytest

from p2pd.core.config import NodeSettings, RunFile, load_settings, setting_names
from p2pd.core.errors import UsageError
from tests.harness import ROOT

CLEAN = 'name = "caf\u00e9"\n[rounds]\nwindow = "90s"\n[merge]\nroot_ema = 1\n'


def load(tmp_path, content, kind=RunFile):
    path = tmp_path / "settings.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(path, kind)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_however_it_is_saved_it_reads_the_same(tmp_path, encoding, newline):
    settings = load(tmp_path, CLEAN.replace("\n", newline).encode(encoding))
    assert (settings.name, settings.rounds.window, settings.merge.root_ema) == ("caf\u00e9", 90, 1)


def test_only_the_name_is_needed(tmp_path):
    settings = load(tmp_path, 'name = "x"\n[adapter]')
    assert (settings.adapter.rank, settings.adapter.alpha, settings.adapter.targets) == (8, 16, "all-linear")
    assert (settings.rounds.window, settings.rounds.count, settings.rounds.min_peers) == (60, None, 1)
    assert (settings.merge.root_ema, settings.merge.momentum, settings.merge.codec) == (0.9, 0.6, "int8")


@pytest.mark.parametrize(
    ("written", "window_s"), [('"500ms"', 0.5), ('"2 min"', 120), ('"1.5H"', 5400), ("45", 45), ('"45"', 45)]
)
def test_durations(tmp_path, written, window_s):
    assert load(tmp_path, f'name = "x"\n[rounds]\nwindow = {written}').rounds.window == window_s


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('name = "x"\n[train]\nlearning_rte = 1e-3', "Did you mean `train.learning_rate`?"),
        ('name = "x"\n[round]\nwindow = "1s"', "Did you mean `rounds`?"),
        ('name = "x"\nwindow = "1s"', "Did you mean `rounds.window`?"),
        ('name = "x"\n[rounds]\nMin-Peers = 2', "Did you mean `rounds.min_peers`?"),
        ('nmae = "x"', "Did you mean `name`?"),
        ('name = "x"\n[merge]\nqqq = 1', "The settings there are: root_ema, momentum, codec, trim."),
        ('name = "x"\n[rounds]\nwindow = "soon"', "rounds.window: write a number and a unit"),
        ('name = "x"\n[merge]\ncodec = "zip"', "'fp32', 'bf16', 'int8' or 'int4'"),
        ('name = "x"\n[merge]\nroot_ema = nan', "merge.root_ema"),
        ('name = "x"\n[adapter]\ntargets = 3', "adapter.targets: "),
        ('name = "x"\n[model]', "model.source: Field required"),
        ("", "name: Field required"),
        ('name = "x"\n\nwindow: 3', "line 3"),
        (b'\nname = "caf\xe9"', "line 2, is not UTF-8"),
        ("a = " + "[" * 100_000, "not valid TOML"),
        ("#" * (2 << 20), "larger than 1 MiB"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_mistake_is_named_with_its_remedy(tmp_path, content, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        load(tmp_path, content)


def test_peers_never_learn_the_owners_paths(tmp_path):
    shared = load(tmp_path, 'name = "x"\n[model]\nsource = "/secret/model"').shared()
    assert b"secret" not in shared.encode()
    assert shared.model is not None


def test_sizes(tmp_path):
    assert load(tmp_path, 'disk_budget = "1.5 GiB"', NodeSettings).disk_budget == 3 << 29


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_every_example_run_loads(path):
    assert load_settings(path, RunFile).name


@pytest.mark.parametrize("kind", [RunFile, NodeSettings])
def test_every_setting_is_documented(kind):
    page = Path(ROOT / "docs/configuration.md").read_text()
    names = (name.rpartition(".")[2] for name in setting_names(kind))
    assert [name for name in names if f"`{name}`" not in page and f"`[{name}]`" not in page] == []
