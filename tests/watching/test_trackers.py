"""Curves, as each tracker's own client reads them back. None of it leaves this machine."""

import json
import shutil
import sys

import pytest

from p2pd.cli.trackers.command import track
from p2pd.cli.trackers.feed import MAX_PEER_CURVES, Feed
from p2pd.core.config import NodeSettings
from p2pd.core.config_reader import check_settings
from p2pd.core.errors import P2pdError, UsageError
from p2pd.store.store import Store
from tests.harness import p2pd
from tests.watching.support import ROUND_S, RUDE, WORK, MadeUpRun, refused_port, scalars

RATES = [(1, 0.5), (2, 0.5), (3, 0.25)]


@pytest.fixture
def run(tmp_path):
    made = MadeUpRun(tmp_path / "home", ["a", RUDE], name=RUDE)
    for round_, rate in RATES:
        made.add_round(loss=4.0 - round_, rate=rate)
    made.evaluate(1, 3.5)
    return made


def rude_curve(run):
    return f"peer_loss/b_2J_red-{run.signers[1].peer_id[-8:]}"


def test_tensorboard_gets_each_round_once_and_a_late_held_out_loss(run):
    track(home=run.home.path)
    run.add_round(loss=1e300, rate=0.125).evaluate(3, 1.5)
    for _ in range(2):
        track(home=run.home.path)

    ((name, curves),) = scalars(run.home.path / "tensorboard").items()
    assert name.startswith("b_2J_red-")
    assert curves["train/learning_rate"] == [*RATES, (4, 0.125)]
    assert curves[rude_curve(run).replace("loss", "learning_rate", 1)] == curves["train/learning_rate"]
    assert curves["train/loss"] == curves[rude_curve(run)] == [(1, 3), (2, 2), (3, 1)]
    assert curves["eval/loss"] == [(1, 3.5), (3, 1.5)]
    assert curves["swarm/work_per_s"] == [(round_, 2 * WORK / ROUND_S) for round_ in (1, 2, 3, 4)]

    shutil.rmtree(run.home.path / "tensorboard")
    track(home=run.home.path)
    assert scalars(run.home.path / "tensorboard") == {name: curves}


def test_a_rollback_starts_another_run_and_keeps_the_first(run, tmp_path):
    track(to=str(tmp_path / "logs"), home=run.home.path)
    first = run.line[-2]
    run.adopt(first.head.reopened(1, 1), first.candidates)
    run.add_round(rate=0.125)
    track(to=str(tmp_path / "logs"), home=run.home.path)
    rates = [each["train/learning_rate"] for each in scalars(tmp_path / "logs").values()]
    assert rates == [RATES, [(1, 0.5), (2, 0.125)]]


def test_peers_cannot_add_curves_without_end(tmp_path):
    run = MadeUpRun(tmp_path / "home", ["a"] * (MAX_PEER_CURVES + 3))
    for name in ("first", "second"):
        run.add_round(text=json.dumps({"name": name}))
    track(home=run.home.path)
    (curves,) = scalars(run.home.path / "tensorboard").values()
    assert len([tag for tag in curves if tag.startswith("peer_loss/first-")]) == MAX_PEER_CURVES
    assert not [tag for tag in curves if "second" in tag]


@pytest.mark.slow
def test_mlflow_gets_one_run_across_restarts(run, tmp_path):
    from mlflow import MlflowClient

    uri = (tmp_path / "mlruns").as_uri()
    track("mlflow", uri, home=run.home.path)
    run.add_round(rate=0.125)
    track("mlflow", uri, home=run.home.path)

    client = MlflowClient(uri)
    (found,) = client.search_runs([client.get_experiment_by_name("p2pd").experiment_id])
    rates = client.get_metric_history(found.info.run_id, "train/learning_rate")
    assert [(each.step, each.value) for each in rates] == [*RATES, (4, 0.125)]
    assert (found.data.metrics["eval/loss"], found.data.metrics[rude_curve(run)]) == (3.5, 1.0)
    assert (found.data.params["merge.codec"], found.info.status) == ("int2", "FINISHED")


@pytest.mark.slow
def test_a_server_that_is_down_is_named_without_its_password(run):
    with refused_port() as port, pytest.raises(P2pdError, match="`mlflow` failed") as failure:
        track("mlflow", f"http://me:secret@127.0.0.1:{port}", home=run.home.path)
    assert (str(port) in str(failure.value), "secret" in str(failure.value)) == (True, False)
    assert not list(run.home.path.rglob("sent.json"))


@pytest.mark.slow
def test_wandb_gets_the_curves_and_nothing_of_this_machine(run):
    from wandb.proto.wandb_internal_pb2 import Record

    p2pd("track", "wandb", "--to", "team/tries", "--home", run.home.path)
    (file,) = run.home.path.rglob("*.wandb")
    # LevelDB's log, within its first block: after a header, each record has a checksum, a length and a kind.
    data, records = file.read_bytes()[7:], []
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        records.append(Record.FromString(data[7:end]))
        data = data[end:]
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in each.history.item}
        for each in records
        if each.HasField("history")
    ]
    assert [(row["round"], row["train/learning_rate"]) for row in rows[1:]] == RATES
    assert (rows[1]["eval/loss"], rows[1][rude_curve(run)]) == (3.5, 3.0)
    opened = next(each.run for each in records if each.HasField("run"))
    assert (opened.entity, opened.project) == ("team", "tries")
    assert not {each.WhichOneof("record_type") for each in records} & {"stats", "output_raw", "files"}


def test_mistakes_are_named(run, monkeypatch):
    with pytest.raises(UsageError, match="needs a project"):
        track("wandb", home=run.home.path)
    with (
        Store(run.home) as store,
        Feed(run.home, store, "tensorboard", "tensorboard") as feed,
        pytest.raises(P2pdError, match="Another `p2pd track`"),
    ):
        track(home=run.home.path)
    for content, words in (('{"version": 2}', "Upgrade p2pd"), ("{", "is damaged")):
        (feed.folder / "sent.json").write_text(content)
        with pytest.raises(UsageError, match=words):
            track(home=run.home.path)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(UsageError, match="-m pip install mlflow-skinny"):
        track("mlflow", "http://127.0.0.1", home=run.home.path)


@pytest.mark.parametrize(
    ("written", "folder"), [(True, "tensorboard"), ("True", "tensorboard"), (False, None), ("~/tb", "~/tb")]
)
def test_the_tensorboard_setting(written, folder):
    assert check_settings({"tensorboard": written}, NodeSettings, "node.toml").tensorboard == folder
