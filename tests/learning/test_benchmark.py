"""The learning benchmark, at a size that only shows that it is sound."""

from dataclasses import replace
from pydoc_data.topics import topics
from xml.etree import ElementTree

import pytest
import torch

from benchmarks.learning import chart, text, virtual
from benchmarks.learning.__main__ import main
from benchmarks.learning.lab import Lab
from benchmarks.learning.report import SCENARIOS, VARIATIONS, Report, worth
from benchmarks.learning.text import Corpus
from benchmarks.learning.transformer import Transformer, losses
from benchmarks.learning.trial import Result, Trial, batches

pytestmark = pytest.mark.slow

SHORT = Trial(task="scratch", steps=12, round_steps=4, exchange_steps=1).training(
    learning_rate=0.01, warmup_steps=0
)


@pytest.fixture(scope="module")
def corpus():
    whole = Corpus.of("\n\n".join(topics.values()))
    return replace(whole, held_out=whole.held_out[:16])


@pytest.fixture(scope="module")
def lab(corpus, tmp_path_factory):
    return Lab(corpus, tmp_path_factory.mktemp("lab"), base_steps=10)


def test_held_out_text_shares_no_phrase_with_the_rest():
    seen = ["Return the number of items in the container."]
    fresh = "Close the file."
    assert text._unseen(["We return the number of items in a set.", fresh], seen) == [fresh]


def test_nodes_read_different_rows(corpus):
    numbered = torch.arange(64).view(-1, 1)
    streams = [batches(SHORT, numbered, node) for node in range(4)]
    assert sorted(int(row) for stream in streams for _ in range(4) for row in next(stream)) == [*range(64)]


def test_models_in_one_pass_do_not_see_each_other(corpus):
    models, rows = [Transformer(0), Transformer(1)], corpus.train[:4].unflatten(0, (2, 2))
    apart = torch.cat([losses([model], own[None]) for model, own in zip(models, rows, strict=True)])
    torch.testing.assert_close(losses(models, rows), apart)


def test_a_swarm_of_one_with_a_plain_merge_is_one_node(lab):
    trial = SHORT.replace(paces=(1,), exchange_steps=0)
    trial = trial.merging(rule="mean", root_ema=1.0, momentum=0.0, codec="fp32")
    assert lab.result(trial).loss == pytest.approx(lab.result(trial.replace(method="alone")).loss, abs=1e-4)


def test_the_error_of_separate_means_is_their_covariance():
    head = {"x.lora_A.w": torch.ones(1, 1), "x.lora_B.w": torch.zeros(1, 1)}
    deltas = [dict(zip(head, torch.tensor(pair).view(2, 1, 1), strict=True)) for pair in ([0.0, 1], [2.0, 3])]
    # The mean of 1 * 1 and 3 * 3 is 5, and the product of the means is 4.
    assert virtual.lora_error(head, deltas, [1, 1]) == pytest.approx(1 / 5)


def test_alternating_makes_the_merge_exact(lab):
    trial = SHORT.replace(task="lora", lora_errors=True)
    assert min(lab.result(trial).lora_errors) > 1e-3
    assert max(lab.result(trial.training(alternate=True)).lora_errors) < 1e-9


def test_nodes_can_read_the_very_same_batches(corpus):
    first, last = (next(batches(SHORT.replace(reads="same"), corpus.train, node)) for node in (0, 3))
    assert first.equal(last)


@pytest.mark.parametrize("task", ["scratch", "lora"])
def test_four_times_the_rounds_take_about_the_bytes_of_protocol_1(lab, task):
    trial = SHORT.replace(task=task, steps=16)
    assert lab.result(trial).received_bytes < 1.2 * lab.result(trial.as_released()).received_bytes


CHANGES = VARIATIONS | {name: scenario.change for name, scenario in SCENARIOS.items()}


@pytest.mark.parametrize("name", CHANGES)
def test_each_change_changes_the_result(lab, name):
    trial = SHORT.replace(steps=5, round_steps=5)
    assert lab.result(CHANGES[name](trial)).loss != lab.result(trial).loss


def test_a_swarm_learns_the_glyphs_through_batch_norm(lab):
    first, last = lab.result(SHORT.replace(task="glyphs", steps=40, round_steps=10, paces=(1, 1)), 2).curve
    assert last[1] < first[1] - 0.02


def test_worth_is_interpolated_between_the_runs_of_one_node():
    alone = {1: 3.0, 2: 2.0, 4: 1.5}
    assert [worth(alone, loss) for loss in (3.0, 2.0, 1.75, 1.5)] == pytest.approx([1, 2, 8**0.5, 4])


def test_a_baseline_gets_its_best_rate_and_beta1_and_a_swarm_only_its_rate(lab, monkeypatch):
    def result(trial):
        distance = abs(trial.train.learning_rate - 0.002) + abs(trial.train.beta1 - 0.9)
        return Result(curve=((1.0, distance),))

    monkeypatch.setattr(lab, "result", result)
    found = [lab.tuned(SHORT.replace(method=method)).train for method in ("parallel", "swarm")]
    assert [(each.learning_rate, each.beta1) for each in found] == [(0.002, 0.9), (0.002, SHORT.train.beta1)]


def test_the_report_has_each_method_and_a_picture(lab, capsys, monkeypatch):
    monkeypatch.setattr(lab, "tuned", lambda trial, **_: trial)
    report = Report(lab, SHORT.replace(steps=16, round_steps=2), seeds=1)
    report.headline("scratch")
    assert "| Data-parallel, Muon |" in capsys.readouterr().out
    picture = ElementTree.fromstring(chart.draw({"scratch": report.curves("scratch")}))
    assert "Swarm, protocol 1" in picture.itertext()


def test_a_text_that_is_too_short_is_refused(tmp_path, capsys):
    (tmp_path / "short.txt").write_text("One paragraph.")
    with pytest.raises(SystemExit):
        main(["--text", str(tmp_path / "short.txt")])
    assert "more distinct paragraphs" in capsys.readouterr().err
