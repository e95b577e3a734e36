"""`next`, `runs` and `config show` on homes at rest, and the records that they sign."""

import json
import shutil
import signal
import tomllib
from contextlib import ExitStack, closing

import pytest

from p2pd.core.config import RunFile
from p2pd.core.config_reader import load_settings
from p2pd.core.errors import P2pdError, Refusal, UsageError
from p2pd.core.home import Home
from p2pd.core.keys import Key
from p2pd.core.manifest import Manifest
from p2pd.core.queued_runs import MemberNews, RunList, SignedMemberNews, SignedRunList
from p2pd.core.records import Amendment, SignedAmendment
from p2pd.daemon.runs.causes import public_cause
from p2pd.daemon.runs.changeover import Changeover, Departure
from p2pd.daemon.runs.early_stop import has_stalled
from p2pd.daemon.runs.envelopes import RunEnvelope
from p2pd.store.store import Store
from tests.harness import ROOT
from tests.runs.support import command, run_file, runs
from tests.store.support import FIRST, ME, branch
from tests.texts import write_text

LORA = {"model": {"source": "tiny"}, "adapter": {"rank": 4}}
VECTORS = json.loads((ROOT / "protocols/vectors/runs.json").read_text())["cases"]


@pytest.fixture
def home(tmp_path):
    command(tmp_path / "home", "init", run_file(tmp_path, "first", **LORA))
    return tmp_path / "home"


def signed_list(home):
    with Store(Home(home)) as store:
        return store.runs.signed()


def test_runs_are_queued_in_order_and_can_be_cancelled(home, tmp_path):
    second, third = run_file(tmp_path, "second", **LORA), run_file(tmp_path, "third", start={})
    assert "Queued run 3 (third), after run 2 (second)." in command(home, "next", second, third, second)
    listed = runs(home)
    assert [(run["name"], run["state"]) for run in listed] == [
        ("first", "running"),
        *((name, "queued") for name in ("second", "third", "second")),
    ]
    assert len({run["run"] for run in listed}) == 4
    assert (listed[2]["settings"]["adapter"]["rank"], listed[2]["model"]) == (4, "tiny")

    for name, why in (
        ("second", "all named"),
        ("2", "starts from run 2"),
        ("1", "too late"),
        ("9", "no run"),
    ):
        with pytest.raises(UsageError, match=why):
            command(home, "next", "--cancel", name)
    command(home, "next", "--cancel", "third")
    assert [run["number"] for run in runs(home)] == [1, 2, 4]


@pytest.mark.parametrize(
    ("tables", "why"),
    [
        ({"protocol": 1}, "protocol 2"),
        ({"model": {"source": "./absent"}}, "does not exist"),
        ({"start": {"run": "typo"}}, "knows no run `typo`"),
        ({"start": {}, "adapter": {"rank": 8}}, r"another \[adapter\]"),
        ({"start": {}, "model": {"source": "tiny", "quantization": "nf4"}}, r"another \[model\]"),
        ({"start": {"head": "best"}}, "needs a held-out loss"),
        ({"start": {"head": 3}}, "has not begun"),
        (LORA | {"rounds": {"patience": 3}}, "needs a held-out loss"),
        ({"data": "/etc/passwd"}, "unknown setting `data`"),
        ({"script": "rm -r ."}, "unknown setting `script`"),
    ],
)
def test_one_bad_file_queues_nothing(home, tmp_path, tables, why):
    with pytest.raises(UsageError, match=why):
        command(home, "next", run_file(tmp_path, "sound", **LORA), run_file(tmp_path, "bad", **tables))
    assert signed_list(home) is None


def test_a_run_with_nothing_to_train_is_refused_where_the_learner_is_built_in(tmp_path):
    text = write_text(tmp_path / "a.txt")
    command(tmp_path / "home", "init", run_file(tmp_path, "first", **LORA), "--data", text)
    with pytest.raises(UsageError, match="takes nothing over"):
        command(tmp_path / "home", "next", run_file(tmp_path, "second", train={"learning_rate": 1e-4}))


def test_a_home_of_release_0_1_0_has_one_run_that_can_be_founded_again(tmp_path):
    shutil.copytree(ROOT / "tests/releases/0.1.0/home", home := tmp_path / "home")
    for key in home.glob("*.key"):
        key.chmod(0o600)
    (run,) = runs(home)
    assert (run["number"], run["here"]) == (1, "present")
    assert run["head"] == json.loads(command(home, "heads", "--run", "1", "--json"))[-1]["head"]
    (file := tmp_path / "again.toml").write_text(command(home, "config", "show"))
    with Store(Home(home)) as store:
        manifest = store.ledger.manifest()
    assert load_settings(file, RunFile).manifest(manifest.owner) == manifest


def test_between_runs_signals_are_put_off_and_an_ignored_one_stays_ignored(home):
    caught = []
    handlers = {signal.SIGTERM: signal.SIG_IGN, signal.SIGUSR1: lambda number, _: caught.append(number)}
    with ExitStack() as stack:
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        changeover = stack.enter_context(closing(Changeover(Home(home))))
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN  # as under Slurm
        changeover.begin(Departure())
        signal.raise_signal(signal.SIGUSR1)
        assert caught == []
        changeover.end(stack.enter_context(Store(Home(home))), Home(home).settings())
        assert caught == [signal.SIGUSR1]


def test_only_the_founder_of_a_run_of_protocol_2_can_queue(home, tmp_path):
    file = run_file(tmp_path, "second")
    command(tmp_path / "member", "join", command(home, "invite"), "--follow")
    assert Home(tmp_path / "member").settings().follow
    assert runs(tmp_path / "member") == []
    with pytest.raises(UsageError, match="founded the first run"):
        command(tmp_path / "member", "next", file)
    command(tmp_path / "old", "init", run_file(tmp_path, "old", protocol=1))
    for words in (("next", file), ("finish",), ("amend", "--learning-rate", "1e-4")):
        with pytest.raises(UsageError, match="protocol 1"):
            command(tmp_path / "old", *words)


@pytest.mark.parametrize("rate", ["0", "-1", "nan", "inf"])
def test_a_rate_must_be_a_number_above_zero(home, rate):
    with pytest.raises(UsageError, match="learning_rate"):
        command(home, "amend", f"--learning-rate={rate}")


def test_what_config_show_prints_queues_the_same_run(home, tmp_path):
    (tmp_path / "again.toml").write_text(text := command(home, "config", "show"))
    assert tomllib.loads(text)["model"]["source"] == "tiny"
    command(home, "next", tmp_path / "again.toml")
    first, second = signed_list(home).runs.runs
    assert (
        first.manifest.settings
        == second.manifest.settings
        == load_settings(tmp_path / "again.toml", RunFile).shared()
    )


def test_the_list_holds_no_path_and_only_the_owner_can_sign_it(home, tmp_path):
    (tmp_path / "secret-model").mkdir()
    command(home, "next", run_file(tmp_path, "second", model={"source": "secret-model"}))
    signed, identity = signed_list(home), Home(home).identity()
    sealed = RunEnvelope(run=1, runs=signed).sealed()
    assert str(tmp_path).encode() not in sealed
    assert signed.runs.runs[1].base == "secret-model"  # as the genesis will have it
    RunEnvelope.opened(sealed).runs.verify(identity.run, identity.owner)

    for forged in (
        signed.replace(runs=signed.runs.replace(current=2)),
        SignedRunList.sign(signed.runs, Key.generate()),
    ):
        with pytest.raises(Refusal, match="signature"):
            forged.verify(identity.run, identity.owner)
    with pytest.raises(Refusal, match="another membership"):
        signed.verify("0" * 64, identity.owner)
    with pytest.raises(Refusal):
        RunEnvelope.opened(sealed[:-5])


@pytest.mark.parametrize("case", VECTORS, ids=[each["name"] for each in VECTORS])
def test_a_record_has_the_id_of_its_vector(case):
    (kind,) = (each for each in (Amendment, Manifest, MemberNews, RunList) if each.domain == case["domain"])
    assert kind.model_validate_json(json.dumps(case["record"])).id == case["id"]


def test_a_members_news_is_bounded_and_stays_text(home):
    identity = Home(home).identity()
    news = MemberNews(run=identity.run, sequence=1, name="a\nb", problem="\x1b[2Jgone")
    signed = SignedMemberNews(
        news=news, credential=identity.credential, signature=Home(home).node_key().sign(news.id)
    )
    signed.verify(identity.run, identity.owner)
    assert signed.sentence(2).isprintable()
    with pytest.raises(Refusal):
        signed.replace(news=news.replace(problem="other")).verify(identity.run, identity.owner)
    with pytest.raises(ValueError, match="400"):
        news.replace(problem="x" * 401)


@pytest.mark.parametrize(
    ("reason", "message", "told"),
    [
        ("out_of_memory", "The learner ran out of memory.", "The learner ran out of memory."),
        ("os_error", "/home/ann/my data/a.txt: Permission denied.", "a.txt: Permission denied."),
        ("unknown_model", "Cannot read `org/name`.", "Cannot read `org/name`."),
        ("bad_data", "/home/ann/a.jsonl, line 3, has `secret`.", "Its data is missing or broken"),
        ("learner_crashed", "KeyError: 'secret'", "Its learner fails (learner_crashed)."),
    ],
)
def test_peers_hear_the_cause_without_the_nodes_folders_or_data(reason, message, told):
    assert public_cause(P2pdError(reason, message)).startswith(told)


def test_patience_counts_from_the_lowest_loss_and_anew_after_the_owner_steers(tmp_path):
    with Store(Home(tmp_path), ME.peer_id) as store:
        ledger, verdicts = store.ledger, []
        ledger.adopt(FIRST)
        for signed, loss in zip(branch(FIRST, ME, 8), (3, 2, 2, 1, 1.5, 1, 1.2, 1.1), strict=True):
            ledger.adopt(signed)
            ledger.set_eval_loss(signed.head.id, loss)
            verdicts.append(has_stalled(ledger, 2))
            if signed.head.round == 6:
                more = Amendment(version=2, run=signed.head.run, number=1, after=signed.head.id, count=99)
                ledger.add_amendment(SignedAmendment(amendment=more, signature="0" * 128))
        assert verdicts == [False, False, False, False, False, True, False, True]
        assert not has_stalled(ledger, 0)
