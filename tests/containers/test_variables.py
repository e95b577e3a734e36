"""From the environment of `p2pd up` to node.toml."""

import importlib.util
import os
import re
import tomllib

import pytest

from p2pd.cli.container import variables
from p2pd.cli.container.founding import init_arguments
from p2pd.cli.container.preparing import prepare
from p2pd.cli.container.providers import outside_addresses
from p2pd.cli.container.settings_file import apply_settings
from p2pd.core.errors import UsageError
from p2pd.core.home import Home
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from p2pd.core.redaction import redacted
from p2pd.core.stopping import stop_times
from tests.containers.support import OUTSIDE
from tests.harness import ROOT

TOKEN = Token.issue(Key.generate(), "0" * 64).text()
PEER = Key.generate().public
RUNPOD = {"RUNPOD_POD_ID": "x", "RUNPOD_PUBLIC_IP": "203.0.113.5", "RUNPOD_TCP_PORT_4710": "40001"}
VAST = {"VAST_CONTAINERLABEL": "C.1", "PUBLIC_IPADDR": "203.0.113.6\n", "VAST_TCP_PORT_4710": "50001"}


@pytest.fixture(autouse=True)
def given(monkeypatch, tmp_path):
    """Makes these the only variables that bear on p2pd."""

    def give(**wanted):
        for name in [name for name in os.environ if name.startswith(OUTSIDE) or name == "PUBLIC_IPADDR"]:
            monkeypatch.delenv(name)
        for name, value in wanted.items():
            monkeypatch.setenv(name, str(value))

    give()
    monkeypatch.chdir(tmp_path)
    return give


@pytest.fixture
def home(tmp_path):
    made = Home(tmp_path / "home")
    made.path.mkdir()
    made.settings_file.write_text('# mine\nthreads = 2  # kept\n\n[data_fields]\ntext = "body"\n')
    return made


def start(home, from_token=()):
    variables.check_names()
    apply_settings(home, variables.given_settings(), from_token)
    return home.settings()


@pytest.mark.parametrize(
    ("variable", "text", "value"),
    [
        ("P2PD_BATCH_SIZE", "4", 4),
        ("P2PD_BATCH_SIZE", '"4"\r', 4),
        ("P2PD_BATCH_SIZE", "", None),
        ("P2PD_NAME", "007", "007"),
        ("P2PD_NAME", "'Ann's # \"rig\"'", "'Ann's # \"rig\"'"),
        ("P2PD_METRICS", "True", "127.0.0.1:9471"),
        ("P2PD_METRICS", "9000", "127.0.0.1:9000"),
        ("P2PD_SHARD", "false", False),
        ("P2PD_FOLLOW", "1", True),
        ("P2PD_RELAY", "Off", False),
        ("P2PD_BATCH_SIZE", "1", 1),
        ("P2PD_NAME", "true", "true"),
        ("P2PD_TENSORBOARD", "yes", "tensorboard"),
        ("P2PD_PROXY", "socks5://me:a,b@[::1]:1080", "socks5://me:a,b@[::1]:1080"),
        ("P2PD_NO_PROXY", ".example.org,192.0.2.0/24", (".example.org", "192.0.2.0/24")),
        ("P2PD_ANNOUNCE", "wss://example.org/a", ("/dns/example.org/tcp/443/wss/http-path/a",)),
        ("P2PD_UPLOAD_LIMIT", "8Mbit/s", 1_000_000),
        ("P2PD_EVAL_SPLIT", "5%", 0.05),
        ("P2PD_DEVICES", "cuda:0, cuda:1", ("cuda:0", "cuda:1")),
        ("P2PD_LISTEN", "[::]:4710", ("/ip6/::/tcp/4710",)),
        ("P2PD_LISTEN", "[]", ()),
        ("P2PD_LISTEN", '["0.0.0.0:1", "[::]:2"]', ("/ip4/0.0.0.0/tcp/1", "/ip6/::/tcp/2")),
        ("P2PD_DATA_FIELDS", '{ prompt = "q", completion = "a" }', {"prompt": "q", "completion": "a"}),
        ("P2PD_SCRIPT", "sh -c 'echo a, b'", ("sh", "-c", "echo a, b")),
    ],
)
def test_a_setting_comes_from_its_variable_and_goes_with_it(given, home, variable, text, value):
    name = variables.SETTINGS[variable]
    given(**{variable: text})
    assert getattr(start(home), name) == value
    written = home.settings_file.stat().st_ino
    assert getattr(start(home), name) == value
    assert home.settings_file.stat().st_ino == written, "nothing changes, so nothing is written"
    given()
    start(home)
    assert name not in tomllib.loads(home.settings_file.read_text())
    assert home.settings_file.read_text().startswith("# mine\nthreads = 2  # kept\n")


def test_paths_are_relative_to_the_working_folder(given, home, tmp_path):
    (tmp_path / "train.py").touch()
    given(P2PD_SCRIPT="train.py --fast", P2PD_EVAL_DATA="held, out.txt", P2PD_CHAT_TEMPLATE="some/model")
    settings = start(home)
    assert settings.script == (str(tmp_path / "train.py"), "--fast")
    assert (settings.eval_data, settings.chat_template) == (str(tmp_path / "held, out.txt"), "some/model")
    given(P2PD_TENSORBOARD="curves")
    assert start(home).tensorboard == str(tmp_path / "curves")
    given(P2PD_DATA='["a.txt", { path = "b/*.jsonl", fields = { text = "t" } }]')
    assert [each.path for each in start(home).datasets] == [f"{tmp_path}/a.txt", f"{tmp_path}/b/*.jsonl"]


def test_a_variable_replaces_what_join_wrote_as_tables(given, home, tmp_path):
    home.settings_file.write_text('version = 1\n[[data]]\npath = "a"\n[[data]]\npath = "b"\n')
    given(P2PD_DATA="c.txt", P2PD_NAME="n")
    assert (start(home).data, start(home).name) == (f"{tmp_path}/c.txt", "n")


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ({"P2PD_DAT": "a.txt"}, "Did you mean P2PD_DATA?"),
        ({"p2pd_data": "a.txt"}, "Did you mean P2PD_DATA?"),
        ({"P2PD_TOKENFILE": TOKEN}, "Did you mean P2PD_TOKEN_FILE?"),
        ({"P2PD_BATCH_SIZE": "many"}, "P2PD_BATCH_SIZE: batch_size"),
        ({"P2PD_DEVICES": "gpu0"}, "P2PD_DEVICES: devices"),
        ({"P2PD_BOOTSTRAP": "hub:4710"}, "lacks the /p2p/ID"),
        ({"P2PD_FOLLOW": "maybe"}, "P2PD_FOLLOW: follow"),
        ({"P2PD_PROXY": "http://me:hunter2/x@proxy"}, "like http://proxy:3128 or socks5://user:password@"),
        ({"P2PD_ANNOUNCE": "wss://me:hunter2@example.org"}, "takes no user or password"),
        ({"P2PD_DATA": "[" * 50_000}, "P2PD_DATA: data"),
        ({"P2PD_NAME": TOKEN}, "P2PD_NAME holds a token. That belongs in P2PD_TOKEN."),
        ({"P2PD_DATA": "a.txt", "P2PD_SCRIPT": "sh"}, "`data` or `script`, not both"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_wrong_variable_is_named_and_changes_nothing(given, home, wanted, words):
    before = home.settings_file.read_text()
    given(**wanted)
    with pytest.raises(UsageError, match=re.escape(words)) as refused:
        start(home)
    assert TOKEN not in str(refused.value) and "hunter2" not in str(refused.value)
    assert words in redacted(str(refused.value))
    assert home.settings_file.read_text() == before


def test_the_variables_that_kubernetes_makes_of_a_service_only_warn(given, home, capsys):
    given(P2PD_PORT="tcp://10.0.0.1:4710", P2PD_SERVICE_HOST="10.0.0.1", P2PD_PORT_4710_TCP_PROTO="tcp")
    start(home)
    assert "mean nothing to p2pd: P2PD_PORT, " in capsys.readouterr().err


def test_the_outside_address_follows_the_provider_from_start_to_start(given, home):
    steps = [
        (RUNPOD, ("/ip4/203.0.113.5/tcp/40001",)),
        (RUNPOD | {"RUNPOD_TCP_PORT_4710": "40002"}, ("/ip4/203.0.113.5/tcp/40002",)),
        (VAST, ("/ip4/203.0.113.6/tcp/50001",)),
        (VAST | {"P2PD_LISTEN": "0.0.0.0:80", "VAST_TCP_PORT_80": "8"}, ("/ip4/203.0.113.6/tcp/8",)),
        (VAST | {"PUBLIC_IPADDR": "2001:db8::1"}, ("/ip6/2001:db8::1/tcp/50001",)),
        (VAST | {"P2PD_ANNOUNCE": "a.example.org"}, ("/dns/a.example.org/tcp/4710",)),
        (VAST | {"P2PD_LISTEN": "ws://0.0.0.0:4710/a"}, ("/ip4/203.0.113.6/tcp/50001/ws/http-path/a",)),
        (
            {"RUNPOD_POD_ID": "x", "P2PD_LISTEN": "0.0.0.0:4710/ws"},
            ("/dns/x-4710.proxy.runpod.net/tcp/443/wss",),
        ),
        ({}, ()),
    ]
    for wanted, announced in steps:
        given(**wanted)
        assert start(home).announce == announced


def test_an_address_that_the_user_wrote_stays_and_is_queried_if_the_provider_names_another(
    given, home, capsys
):
    home.settings_file.write_text('announce = ["203.0.113.5:40001"]')
    for port, is_queried in (("40001", False), ("", False), ("40002", True)):
        given(**RUNPOD | {"RUNPOD_TCP_PORT_4710": port})
        assert start(home).announce == ("/ip4/203.0.113.5/tcp/40001",)
        assert ("warning" in capsys.readouterr().err) == is_queried


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (RUNPOD | {"RUNPOD_TCP_PORT_4710": ""}, "add 4710 to the pod's exposed TCP ports"),
        (VAST | {"VAST_TCP_PORT_4710": ""}, "`-p 4710:4710`"),
        (RUNPOD | {"RUNPOD_PUBLIC_IP": ""}, "RUNPOD_PUBLIC_IP and RUNPOD_TCP_PORT_4710 make no address"),
        (VAST | {"VAST_TCP_PORT_4710": "70000"}, "Set P2PD_ANNOUNCE"),
    ],
)
def test_a_container_that_nobody_can_reach_says_so(given, capsys, wanted, words):
    given(**wanted)
    assert outside_addresses(["0.0.0.0:4710"]) == []
    assert words in capsys.readouterr().err


def test_new_addresses_of_peers_come_first_and_old_ones_stay(given, home):
    first, second = (f"/ip4/192.0.2.1/tcp/{port}/p2p/{PEER}" for port in (1, 2))
    assert start(home, [first]).bootstrap == (first,)
    given(P2PD_BOOTSTRAP=f"192.0.2.1:2/p2p/{PEER}")
    assert start(home, [first]).bootstrap == (second, first)
    given()
    assert start(home).bootstrap == (second, first)
    many = tuple(f"/ip4/192.0.2.1/tcp/{port}/p2p/{PEER}" for port in range(3, 66))
    assert start(home, many).bootstrap == (*many, second)


@pytest.mark.parametrize(
    ("wanted", "added"),
    [
        ({"P2PD_DATA": "/a", "P2PD_EVAL_SPLIT": "5%"}, ["--data=/a", "--eval-split=0.05"]),
        (
            {"P2PD_DATA": '[{ path = "/a", share = 3 }, { path = "/b", share = 1 }]'},
            ["--data=/a", "--data=/b", "--share=3.0", "--share=1.0"],
        ),
        ({"P2PD_SCRIPT": "sh -c 'a b'"}, ["--script=sh -c 'a b'"]),
        ({"P2PD_DATA": '[{ path = "/a", encoding = "cp1252" }]'}, []),
    ],
)
def test_init_plans_for_the_learner_that_the_variables_name_or_says_that_it_cannot(
    given, capsys, wanted, added
):
    given(P2PD_INIT_ARGS="--model tiny", **wanted)
    assert init_arguments(variables.given_settings()) == [*added, "--model", "tiny"]
    assert ("without a look at the data" in capsys.readouterr().err) == (not added)


def test_a_light_install_refuses_data_before_it_joins(given, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    given(P2PD_TOKEN=TOKEN, P2PD_DATA=ROOT / "LICENSE")
    with pytest.raises(UsageError, match="use the trainer's image"):
        prepare(Home(tmp_path / "hub"))
    assert not (tmp_path / "hub").exists()


@pytest.mark.parametrize(
    "wanted", [{"P2PD_SCRIPT": "sh https://me:hunter2@example.org"}, {"P2PD_PROXY": "me:hunter2@proxy:3128"}]
)
def test_a_password_makes_the_file_private_and_is_not_printed(given, home, capsys, wanted):
    given(**wanted)
    start(home)
    assert home.settings_file.stat().st_mode & 0o777 == 0o600
    assert "hunter2" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_token_comes_from_a_variable_or_a_file(given, tmp_path, encoding):
    file = tmp_path / "token"
    given(P2PD_TOKEN_FILE=file)
    assert variables.given_token() is None
    file.write_bytes(f"{TOKEN}\r\n".encode(encoding))
    assert variables.given_token().text() == TOKEN
    given(P2PD_TOKEN=f"'{TOKEN}'")
    assert variables.given_token().text() == TOKEN
    given(P2PD_TOKEN_FILE=TOKEN)
    with pytest.raises(UsageError, match="holds a token, not a path"):
        variables.given_token()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("via http://me:p@ss/w:rd@proxy:3128 failed", "via http://***@proxy:3128 failed"),
        ("git clone https://ghp_abc@example.org/a", "git clone https://***@example.org/a"),
        (f"P2PD_TOKEN={TOKEN} HF=hf_{'x' * 34}", "P2PD_TOKEN=*** HF=***"),
        ("see https://example.org/model@main or a@b.org", "see https://example.org/model@main or a@b.org"),
    ],
    ids=range(4),
)
def test_secrets_are_taken_out_of_text(text, shown):
    assert redacted(text) == shown


def test_a_stop_ends_before_its_timeout(given):
    assert stop_times() == (30, 10, None)
    given(P2PD_STOP_TIMEOUT="10s")
    leave_s, script_s, kill_s = stop_times()
    assert leave_s + script_s < kill_s < 10
    for wrong in ("soon", "0", "-1", "2d"):
        given(P2PD_STOP_TIMEOUT=wrong)
        with pytest.raises(UsageError, match="P2PD_STOP_TIMEOUT is not a time"):
            stop_times()


def test_the_manual_and_deploy_name_only_variables_that_exist():
    page = (ROOT / "docs/containers.md").read_text()
    files = [file.read_text() for file in (ROOT / "deploy").iterdir() if file.is_file()]
    assert set(re.findall(r"P2PD_[A-Z_]+", "".join([page, *files]))) <= set(variables.KNOWN)
    assert [name for name in variables.KNOWN if name not in variables.SETTINGS and name not in page] == []
