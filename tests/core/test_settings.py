"""run.toml and node.toml, as people write and mistype them."""

import re
from pathlib import Path

import pytest

from p2pd.core.config import NodeSettings, RunFile
from p2pd.core.config_reader import load_settings, setting_names
from p2pd.core.errors import UsageError
from p2pd.core.home import Home
from p2pd.daemon.settings import LiveSettings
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
    run_file = load(tmp_path, 'name = "x"\n[adapter]')
    settings = run_file.shared()
    assert (settings.adapter.rank, settings.adapter.alpha, settings.adapter.targets) == (8, 16, "all-linear")
    assert (run_file.protocol, settings.rounds.unit, settings.rounds.min_peers) == (2, None, 1)


@pytest.mark.parametrize(
    ("said", "window", "rule", "root_ema", "codec", "beta1"),
    [
        ("", "auto", "whitened", 0.7, "int2", 0.6),
        ('rounds.work = "1M"\nmerge.trim = 0.2', "auto", "whitened", 0.7, "int2", 0.6),
        ("rounds.count = 5", 60, "whitened", 0.7, "int2", 0.6),
        ('rounds = { count = 5, window = "Auto" }', "auto", "whitened", 0.7, "int2", 0.6),
        ('merge.codec = "int8"\ntrain.beta1 = 0.9\nrounds.window = 60', 60, "whitened", 0.7, "int8", 0.9),
        ("merge.momentum = 0.6", "auto", "mean", 0.9, "int8", 0.9),
        ("merge.root_ema = 0.5", "auto", "mean", 0.5, "int8", 0.9),
        ('merge.rule = "mean"', "auto", "mean", 0.9, "int8", 0.9),
        ('merge = { rule = "whitened", root_ema = 0.5 }', "auto", "whitened", 0.5, "int2", 0.6),
        ('protocol = 1\nmerge.rule = "mean"', 60, None, 0.9, "int8", 0.9),
    ],
)
def test_the_defaults_follow_from_what_the_file_says(tmp_path, said, window, rule, root_ema, codec, beta1):
    settings = load(tmp_path, f'name = "x"\n{said}').shared()
    merge = settings.merge
    assert (settings.rounds.window, settings.train.beta1) == (window, beta1)
    assert (merge.rule, merge.root_ema, merge.momentum, merge.codec) == (rule, root_ema, 0.6, codec)
    assert merge.stripe_above == (8 if rule else None)


@pytest.mark.parametrize("written", ['"2.5M"', '"2500 k"', '"0.0025B"', "2_500_000", "2.5e6", '"2_500_000"'])
def test_amounts_of_work(tmp_path, written):
    assert load(tmp_path, f'name = "x"\n[rounds]\nwork = {written}').rounds.work == 2_500_000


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
        (
            'name = "x"\n[merge]\nqqq = 1',
            "The settings there are: rule, root_ema, momentum, codec, trim, stripe_above.",
        ),
        ('name = "x"\n[rounds]\nwindow = "soon"', "rounds.window: write a number and a unit"),
        ('name = "x"\n[merge]\ncodec = "zip"', "'fp32', 'bf16', 'int8', 'int4' or 'int2'"),
        (
            'name = "x"\n[rounds]\nwork = "10M"\nepochs = 2',
            "`work` and `epochs` each say when the run ends; keep",
        ),
        ('name = "x"\n[rounds]\nwork = "0M"', "rounds.work: a budget of 0 trains nothing; raise it"),
        ('name = "x"\n[rounds]\nepochs = 0', "rounds.epochs: a budget of 0"),
        ('name = "x"\n[rounds]\nduration = "0h"', "rounds.duration: a budget of 0"),
        ('name = "x"\n[rounds]\ncount = -1', "rounds.count: a budget of -1"),
        ('name = "x"\n[rounds]\nwork = "lots"', 'such as "500k", "10M" or "2B"'),
        ('name = "x"\nprotocol = 3', "protocol: Input should be 1 or 2"),
        (
            'name = "x"\nprotocol = 1\n[rounds]\nwork = 5',
            "`protocol = 1` cannot express `rounds.work`; leave",
        ),
        ('name = "x"\nprotocol = 1\n[rounds]\nwindow = "auto"', 'cannot express `rounds.window = "auto"`'),
        ('name = "x"\nprotocol = 1\n[merge]\ncodec = "int2"', 'cannot express `merge.codec = "int2"`'),
        ('name = "x"\nprotocol = 1\n[merge]\nrule = "whitened"', 'cannot express `merge.rule = "whitened"`'),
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
    with pytest.raises(UsageError, match="disk_budget: write a number and a unit"):
        load(tmp_path, f'disk_budget = "{"9" * 400} GB"', NodeSettings)


def test_one_dataset_under_two_spellings_is_refused(tmp_path):
    (tmp_path / "node.toml").write_text('data = ["a.txt", "./a.txt"]')
    with pytest.raises(UsageError, match="names one dataset twice"):
        Home(tmp_path).settings()


def test_a_reload_that_fits_only_after_a_restart_changes_nothing_until_then(tmp_path):
    file = tmp_path / "node.toml"
    file.write_text('listen = ["/ip4/127.0.0.1/tcp/4710/wss"]\ntls_certificate = "node.pem"')
    live = LiveSettings(Home(tmp_path))
    file.write_text('listen = ["/ip4/127.0.0.1/tcp/4710"]')

    assert not live.reload()
    assert live.current.tls_certificate and "Restart the daemon" in live.warning
    live.restart()
    assert (live.current.tls_certificate, live.warning) == (None, None)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_every_example_run_loads(path):
    assert load_settings(path, RunFile).name


@pytest.mark.parametrize("kind", [RunFile, NodeSettings])
def test_every_setting_is_documented(kind):
    page = Path(ROOT / "docs/configuration.md").read_text()
    names = (name.rpartition(".")[2] for name in setting_names(kind))
    assert [name for name in names if f"`{name}`" not in page and f"`[{name}]`" not in page] == []
