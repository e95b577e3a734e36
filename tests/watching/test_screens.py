"""`top`, `peers` and `report` with many trainers, some of them rude."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from rich.cells import cell_len

from p2pd.cli.reports import peer_rows, rows
from p2pd.cli.reports.commands import report
from p2pd.cli.reports.html_report import write_page
from p2pd.cli.reports.loaded_run import load_run
from p2pd.cli.reports.top import Snapshot, _heads, screen
from p2pd.control.learner_messages import DeviceUse
from p2pd.control.messages import HoldUpReport, PeerReport, StatusReport
from p2pd.core.errors import UsageError
from p2pd.core.keys import Key
from tests.harness import ROOT
from tests.swarm.test_operating import Page
from tests.watching.support import RUDE, MadeUpRun

SPELT_OUT = '../<b>"\\x1b[2J[red]\\n'
RELEASED = ROOT / "tests/releases/0.1.0"


def released(name):
    """What a daemon of release 0.1.0 answered."""
    return json.dumps(json.loads((RELEASED / "reports.json").read_text())[name])


def trainer(name, **changes):
    peer = PeerReport.model_validate_json(released("peers")[1:-1])
    known = {"peer_id": Key.generate().public, "state": "training", "work": 9, "work_per_s": 1500.0}
    return peer.replace(name=name, **known | changes)


@pytest.fixture
def status():
    return StatusReport.model_validate_json(released("status"))


def drawn(status, peers, height, scrolled=0):
    lines, _ = screen(Snapshot(status, peers, [], []), 100, height, scrolled)
    assert len(lines) <= height
    return "\n".join(line.plain for line in lines)


@pytest.mark.parametrize("height", [6, 24, 50])
def test_top_reaches_every_trainer_on_any_terminal(status, height):
    peers = [trainer(f"node-{number:02}") for number in range(20)]
    screens = [drawn(status, peers, height, scrolled) for scrolled in range(-1, 25)]
    assert set(re.findall(r"node-\d\d", "".join(screens))) == {peer.name for peer in peers}
    assert (screens[0].count("node-") == 20) == (height == 50)


def test_top_asks_only_for_the_last_heads_unless_the_chain_is_another(status):
    def chain(name, length):
        return [SimpleNamespace(head=f"{name}{round_}") for round_ in range(length)]

    def after(heads):
        asked = []
        client = SimpleNamespace(heads=lambda limit: asked.append(limit) or heads[-limit:])
        before = Snapshot(status, [], chain("a", 300)[-256:], [])
        assert _heads(client, status.replace(head=heads[-1].head), before) == heads[-256:]
        return asked

    assert (after(chain("a", 302)), after(chain("b", 302))) == ([16], [16, 256])


def test_a_peers_words_and_figures_stay_in_their_columns(status):
    devices = (DeviceUse(device=RUDE, name=RUDE * 2),) * 8
    rude = trainer(RUDE, state="gone", last_seen_s=200.0, loss=-1e300, work_per_s=1e15, devices=devices)
    rude = rude.replace(warnings=("disk", "too_hot"))
    status = status.replace(held_up_by=HoldUpReport(peer_id=rude.peer_id, name=RUDE, cause="late", share=0.3))
    text = drawn(status, [rude, trainer("b")], 24)
    assert ("\x1b" in text, f"Held up by {SPELT_OUT}" in text) == (False, True)
    assert re.search(r"gone +3.3min +1e\+03T +\d+% +-1e\+300 +disk\+1", text)
    depth = dict(peer_rows.peer_rows_in_depth(rude, []))
    assert (depth["last seen"], depth["warning"]) == ("3.3 min ago", "(too_hot)")
    assert "1 gone (../" in dict(rows.status_rows(status, [rude]))["trainers"]


def test_wide_letters_leave_the_columns_in_line(status):
    lines = drawn(status, [trainer("\u6771\u4eac\u306e"), trainer("abcdef")], 24).splitlines()
    wide, plain = (line.partition("training")[0] for line in lines if "\u6771" in line or "abcdef" in line)
    assert cell_len(wide) == cell_len(plain)


def test_a_report_of_one_round_has_its_point_and_those_whose_work_is_still_to_come(tmp_path):
    run = load_run(MadeUpRun(tmp_path / "home").add_round().home)
    late = trainer("late", work=0, last_seen_s=1.0)
    write_page([replace(run, peers=[late], names={late.peer_id: "late"})], tmp_path / "run.html")
    page = Page((tmp_path / "run.html").read_text())
    assert ("circle" in page.tags, "late" in page.texts, page.tags.count("meter")) == (True, True, 2)


def test_a_report_lays_runs_over_each_other_and_names_what_differs(tmp_path):
    first = MadeUpRun(tmp_path / "first", ["a", RUDE], train={"learning_rate": 1e-3})
    second = MadeUpRun(tmp_path / "second", name=RUDE, train={"learning_rate": 5e-4})
    for round_ in range(1, 5):
        first.add_round(loss=1 / round_, rate=1e-3).evaluate(round_, 2 / round_)
        second.add_round(loss=1e300 if round_ == 2 else 2 / round_, rate=5e-4)
    report(tmp_path / "both.html", [second.home.path], home=first.home.path)

    page = Page((tmp_path / "both.html").read_text())
    assert page.tags.count("polyline") == 2 + 1 + 2 + 2 + 1, "both losses, rate, speed and timeline"
    assert page.texts.count(f"2. {SPELT_OUT}") == 1 + 3
    assert {"train.learning_rate", "0.0005", "0.5000 (round 4)", "2x H100", SPELT_OUT} <= set(page.texts)
    assert "train.batch_size" not in page.texts
    assert not ({"script"} & set(page.tags) or page.attributes & {"src", "href"})
    with pytest.raises(UsageError, match="8 runs apart"):
        report(tmp_path / "many.html", [second.home.path] * 8, home=first.home.path)


@pytest.mark.parametrize(
    ("loss", "round_", "shown"),
    [
        (2.0, 9, "2.0000"),
        (2.0, 5, "2.0000 in round 5"),
        (3.0, 7, "3.0000 in round 7 (best: 2.0000, round 5)"),
        (None, None, "best: 2.0000, round 5"),
    ],
)
def test_a_held_out_loss_of_an_earlier_head_has_its_round(status, loss, round_, shown):
    status = status.replace(round=9, eval_loss=loss, eval_round=round_, best_eval_loss=2.0, best_round=5)
    assert dict(rows.status_rows(status, []))["held-out loss"] == shown
