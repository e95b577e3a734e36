"""Which template a run trains with, and that its base keeps it."""

import json
from typing import get_args

import pytest

from p2pd.core.errors import UsageError
from p2pd.core.genesis import BaseFileName
from p2pd.data.tokenizer import load_tokenizer, save_tokenizer
from p2pd.learner.builtin.source import ModelSource
from p2pd.learner.builtin.tiny import tiny_tokenizer

NAMED = {"default": "{{ 'plain' }}", "tool_use": "{{ 'tools' }}"}


def model_folder(folder, template=None):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)


def on_a_peer(source, folder):
    save_tokenizer(source.tokenizer(), folder)
    files = {name: folder / name for name in get_args(BaseFileName)}
    return load_tokenizer({name: file for name, file in files.items() if file.exists()})


def test_named_templates_and_tokens_reach_a_peer(tmp_path):
    tokenizer = on_a_peer(ModelSource(model_folder(tmp_path / "model", NAMED)), tmp_path / "base")
    assert (tokenizer.chat_template, tokenizer.pad_token) == (NAMED, "<|end|>")
    assert (tmp_path / "base/chat_template.jinja").read_text() == NAMED["default"]


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_found(tmp_path, name):
    folder = model_folder(tmp_path / "model")
    (tmp_path / "model" / name).write_text(json.dumps({"chat_template": "{{ 'seen' }}"}))
    assert on_a_peer(ModelSource(folder), tmp_path / "base").chat_template == "{{ 'seen' }}"


@pytest.mark.parametrize("own", ["tool_use", "own.jinja", "own.json", "other"])
def test_a_runs_own_template_replaces_the_models(tmp_path, monkeypatch, own):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.jinja").write_text(NAMED["tool_use"], "utf-16")
    (tmp_path / "own.json").write_text(json.dumps({"chat_template": NAMED["tool_use"]}))
    model_folder(tmp_path / "other", NAMED["tool_use"])
    source = ModelSource(model_folder(tmp_path / "model", NAMED), own)
    assert on_a_peer(source, tmp_path / "base").chat_template == NAMED["tool_use"]


def test_what_holds_no_template_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("No template here.")
    for own in (str(tmp_path / "notes.txt"), model_folder(tmp_path / "model")):
        with pytest.raises(UsageError, match="no chat template"):
            ModelSource("tiny", own).tokenizer()
