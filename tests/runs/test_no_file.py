"""`p2pd init --model`."""

import json
import math
import tomllib

import pytest

from p2pd.core.errors import UsageError
from p2pd.core.learning import AdapterSettings
from p2pd.data import estimate
from p2pd.learner.builtin import tiny
from p2pd.learner.builtin.new_adapter import with_new_adapter
from tests.runs.support import command, run_file, runs
from tests.texts import write_text

ASKED = [{"role": "user", "content": "x" * 150}]
RECORDS = {
    "chats": {"messages": [*ASKED, {"role": "assistant", "content": "yes"}]},
    "pairs": {"prompt": "Well?", "chosen": " yes", "rejected": " no"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With no weights, which planning must not need."""
    folder = tmp_path_factory.mktemp("My Model")
    tiny.tiny_model().config.save_pretrained(folder)
    tiny.tiny_tokenizer().save_pretrained(folder)
    return folder


def data(folder, kind):
    if kind == "text":
        return write_text(folder / "text.txt")
    (folder / "data.jsonl").write_text((json.dumps(RECORDS[kind]) + "\n") * 50)
    return folder / "data.jsonl"


def test_the_plan_is_what_a_real_adapter_and_the_data_come_to(tmp_path, model):
    file = data(tmp_path, "chats")
    said = command(tmp_path / "home", "init", "--model", model, "--lora", "--epochs", "5", "--data", file)

    real = with_new_adapter(tiny.tiny_model(), AdapterSettings(), lambda _: True)
    values = sum(each.numel() for each in real.parameters() if each.requires_grad)
    assert f"{values:,} values" in said and "Next: `p2pd run" in said
    assert float(said.split("candidate")[1].split()[0]) * 1000 == pytest.approx(values / 4, rel=0.25)
    (run,) = runs(tmp_path / "home")
    assert (run["budget"]["epochs"], run["model"]) == (5, str(model))


@pytest.mark.parametrize(
    ("kind", "flags", "rate", "epochs", "length"),
    [
        ("text", [], 5e-5, 1, 512),
        ("chats", ["--lora"], 5e-4, 3, 256),
        ("pairs", ["--lora"], 5e-5, 1, 128),
        ("chats", ["--lora", "--learning-rate=1e-3", "--sequence-length=200", "--work=1M"], 1e-3, None, 200),
    ],
)
def test_defaults_follow_the_job_and_a_dry_run_prints_a_file_that_founds_it(
    tmp_path, model, kind, flags, rate, epochs, length
):
    file = data(tmp_path, kind)
    text = command(tmp_path / "home", "init", "--model", model, *flags, "--data", file, "--dry-run")
    assert not (tmp_path / "home").exists()
    table = tomllib.loads(text)
    assert (table["train"]["learning_rate"], table["rounds"].get("epochs")) == (rate, epochs)
    assert table["train"]["sequence_length"] == length

    (tmp_path / "run.toml").write_text(text)
    command(tmp_path / "home", "init", tmp_path / "run.toml", "--data", file)
    assert runs(tmp_path / "home")[0]["learning_rate"] == rate


@pytest.mark.parametrize("tokenized", [math.inf, 20_000])
def test_the_tokens_of_large_data_are_estimated_from_its_start(tmp_path, monkeypatch, tokenized):
    monkeypatch.setattr(estimate, "TOKENIZED_CHARACTERS", tokenized)
    (file := tmp_path / "lines.jsonl").write_text((json.dumps({"text": "abcd" * 100}) + "\n") * 500)
    text = command(tmp_path / "home", "init", "--model", "tiny", "--data", file, "--dry-run")
    assert f"# data: {'' if tokenized == math.inf else 'about '}200,500 tokens" in text  # bytes, and each end


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ([], "Name the model"),
        (["--model", "./absent"], "no model folder"),
        (["--model", "tiny", "--nf4"], "Add --lora"),
        (["--model", "tiny", "--data", "pairs"], "Add --lora"),
        (["--model", "tiny", "--epochs", "1", "--work", "1M"], "keep one"),
        (["--model", "tiny", "--epochs", "0"], "trains nothing"),
        (["--model", "tiny", "--sequence-length", "5000"], "4096 positions"),
        (["--model", "tiny", "--patience", "3", "--data", "text"], "--eval-split"),
        (["file", "--lora"], "--lora is for a run with no file"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_no_home(tmp_path, flags, why):
    files = {
        "pairs": data(tmp_path, "pairs"),
        "text": data(tmp_path, "text"),
        "file": run_file(tmp_path, "x"),
    }
    with pytest.raises(UsageError, match=why):
        command(tmp_path / "home", "init", *(files.get(each, each) for each in flags))
    assert not (tmp_path / "home").exists()
