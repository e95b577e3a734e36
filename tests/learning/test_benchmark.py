"""The learning benchmark, at a size that only shows that it is sound."""

from pydoc_data.topics import topics
from xml.etree import ElementTree

import pytest
import torch

from benchmarks.learning import chart, text, virtual
from benchmarks.learning.__main__ import main
from benchmarks.learning.lab import Lab
from benchmarks.learning.model import Model, losses
from benchmarks.learning.report import TASKS, VARIATIONS, Report
from benchmarks.learning.text import Corpus
from benchmarks.learning.trial import Trial, batches

pytestmark = pytest.mark.slow

SHORT = Trial(task="scratch", steps=12, round_steps=4).training(learning_rate=0.01, warmup_steps=0)


@pytest.fixture(scope="module")
def corpus():
    whole = Corpus.of("\n\n".join(topics.values()))
    return Corpus(whole.base, whole.train, whole.held_out[:16], whole.id)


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
    models, rows = [Model(0), Model(1)], corpus.train[:4].unflatten(0, (2, 2))
    apart = torch.cat([losses([model], own[None]) for model, own in zip(models, rows, strict=True)])
    torch.testing.assert_close(losses(models, rows), apart)


def test_a_swarm_of_one_with_a_plain_merge_is_one_node(lab):
    trial = SHORT.replace(paces=(1,), overlap=0.0).merging(root_ema=1.0, momentum=0.0, codec="fp32")
    assert lab.result(trial).loss == pytest.approx(lab.result(trial.replace(method="alone")).loss, abs=1e-4)


def test_the_error_of_separate_means_is_their_covariance():
    head = {"x.lora_A.w": torch.ones(1, 1), "x.lora_B.w": torch.zeros(1, 1)}
    deltas = [dict(zip(head, torch.tensor(pair).view(2, 1, 1), strict=True)) for pair in ([0.0, 1], [2.0, 3])]
    # The mean of 1 * 1 and 3 * 3 is 5, and the product of the means is 4.
    assert virtual.lora_error(head, deltas, [1, 1]) == pytest.approx(1 / 5)


def test_alternating_makes_the_merge_exact(lab):
    trial = SHORT.replace(task="lora")
    assert min(lab.result(trial).lora_errors) > 1e-3
    assert max(lab.result(trial.training(alternate=True)).lora_errors) < 1e-9


@pytest.mark.parametrize("name", [name for name in VARIATIONS if "steps a round" not in name])
def test_each_variation_changes_the_result(lab, name):
    variation = VARIATIONS[name]
    trial = SHORT.replace(task=variation.tasks[0], steps=5, round_steps=5)
    varied = variation.change(trial)
    assert lab.result(varied).loss != lab.result(trial).loss


def test_the_report_has_each_task_and_a_picture(lab, capsys):
    report = Report(lab, Trial(task="lora", steps=4, round_steps=2).training(warmup_steps=0), seeds=1)
    report.headline()
    assert capsys.readouterr().out.count("Share of the gain") == len(TASKS)
    picture = ElementTree.fromstring(chart.draw({task: report.curves(task) for task in TASKS}))
    assert "Data-parallel" in picture.itertext()


def test_a_text_that_is_too_short_is_refused(tmp_path, capsys):
    (tmp_path / "short.txt").write_text("One paragraph.")
    with pytest.raises(SystemExit):
        main(["--text", str(tmp_path / "short.txt")])
    assert "more distinct paragraphs" in capsys.readouterr().err
