"""`p2pd chat` is judged by stock transformers, on the head's export."""

import io
import json
import os
import shutil
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from p2pd.cli.chat import MAX_INPUT_BYTES, chat
from p2pd.cli.store.export import export
from p2pd.core.errors import UsageError
from p2pd.core.genesis import BaseFile
from p2pd.learner.builtin.genesis import make_genesis
from p2pd.learner.link import DaemonLink
from p2pd.store.store import Store
from tests.learner import architectures
from tests.learner.scripted import ScriptedDaemon
from tests.learner.support import TRAIN, saved
from tests.watching.support import MadeUpRun, stored

pytestmark = pytest.mark.slow

TOKENS = 24
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}{{ mood }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
QUESTION = [{"role": "user", "content": "Caf\u00e9?"}]


def trained(folder, template=None, **tables):
    """A home whose round 1 is its best, and whose tip is round 2. Its source is beside it."""
    torch.manual_seed(0)
    source = saved(architectures.llama(initializer_range=0.2), folder / "source")
    if template:
        (folder / "source/chat_template.jinja").write_text(template)
    tables = {"train": TRAIN | {"template_arguments": {"mood": "!"}}, **tables}
    daemon = ScriptedDaemon(folder / "founding", {"model": {}, **tables}, model_source=source)
    with DaemonLink(daemon.home) as link:
        make_genesis(link, daemon.settings, daemon.home.settings(), folder / "scratch", torch.device("cpu"))
    daemon.close()
    genesis = daemon.genesis
    as_head = {"kind": genesis.head_kind, "schema_hash": genesis.schema_hash}

    def with_files(store):
        files = tuple(
            BaseFile(name=file.name, artifact=stored(store, file, kind="base", format="raw"))
            for file in sorted(daemon.base_folder.iterdir())
        )
        weights = stored(store, daemon.orders.weights_file, **as_head)
        return genesis.replace(weights=weights, base=genesis.base.replace(files=files))

    run = MadeUpRun(folder / "home", genesis=with_files, model={"source": source}, **tables)
    for round_ in (1, 2):
        first = load_file(daemon.orders.weights_file)
        save_file({path: t + 0.1 * torch.randn_like(t) for path, t in first.items()}, folder / "head")
        with Store(run.home) as store:
            weights = stored(store, folder / "head", **as_head)
        run.add_round(weights=weights).evaluate(round_, float(round_))
    return run.home.path


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("lora"), TEMPLATE, adapter={})


@pytest.fixture
def ask(capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # it hides the GPUs

    def run(home, prompt=None, piped=b"", **options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        capsys.readouterr()
        chat(prompt, home=home, **{"max_tokens": TOKENS} | options)
        return capsys.readouterr().out

    return run


def stock_answer(model, folder, messages):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", mood="!"
    )
    output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).lstrip()


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def test_an_adapters_head_and_its_base_answer_as_their_export_does(lora, ask, tmp_path):
    export(tmp_path / "out", "best", with_base=True, home=lora)
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    base = stock(tmp_path / "out/base")
    of_base = stock_answer(base, tmp_path / "out", messages)
    of_head = stock_answer(PeftModel.from_pretrained(base, tmp_path / "out"), tmp_path / "out", messages)

    said = ask(lora, "Caf\u00e9?", head="best", base=True, system="Be brief.")
    assert said == f"[round 1]\n{of_head}\n[base]\n{of_base}\n"
    assert len({of_head, of_base, ask(lora, "Caf\u00e9?", system="Be brief.")[:-1]}) == 3


def test_so_does_a_whole_model_that_has_no_template_of_its_own(ask, tmp_path, monkeypatch):
    from p2pd.learner.chat import ChatModel

    home = trained(tmp_path)
    export(tmp_path / "out", home=home)
    of_head = stock_answer(stock(tmp_path / "out"), tmp_path / "out", QUESTION)
    export(tmp_path / "first", "0", home=home)
    of_base = stock_answer(stock(tmp_path / "first"), tmp_path / "first", QUESTION)

    def after_pruning(self, *args, answer=ChatModel.answer, **options):
        shutil.rmtree(home / "store/artifacts", ignore_errors=True)
        return answer(self, *args, **options)

    monkeypatch.setattr(ChatModel, "answer", after_pruning)
    piped = "Other\r\n\r\nCaf\u00e9?\r\n".encode("utf-16")
    _, second = map(json.loads, ask(home, piped=piped, each_line=True, base=True, json=True).splitlines())
    assert (second["answer"]["text"], second["base"]["text"]) == (of_head, of_base)
    assert of_head != of_base


def test_on_a_terminal_it_remembers_until_told_and_prints_no_control_code(lora, ask, monkeypatch):
    from p2pd.learner.chat import ChatModel

    lines, asked, answer = iter(["one", "", "two", "x" * 9000, "/new", "three"]), [], ChatModel.answer

    def typed(_):
        if (line := next(lines, None)) is None:
            raise EOFError
        return line

    def noting(self, turns, show, **options):
        show("\x1b[2J\x9b\n")
        found = answer(self, turns, show, **options)
        asked.append([turn["content"] for turn in turns if turn["role"] == "user"])
        return found

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("builtins.input", typed)
    monkeypatch.setattr(ChatModel, "answer", noting)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", Terminal())
        patch.setattr(sys, "stdout", shown := Terminal())
        chat(home=lora, max_tokens=TOKENS)
    assert asked == [["one"], ["one", "two"], ["three"]]
    assert shown.getvalue().startswith("\\x1b[2J\\x9b\n")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


def test_an_answer_ends_at_a_stop_phrase_and_no_part_of_that_is_shown():
    from p2pd.learner.builtin.tiny import tiny_tokenizer
    from p2pd.learner.chat import _Stream
    from p2pd.learner.stop_tokens import StopTokens

    tokenizer, shown = tiny_tokenizer(), []
    stream = _Stream(tokenizer, StopTokens({}, ["[END]"], {}), 0, shown.append)
    ids = tokenizer.encode(" \u20ac5 [or] so[END] more")
    assert next(end for end in range(1, len(ids)) if stream.take(ids[:end])) == len(ids) - len(" more")
    stream.end()
    assert ("".join(shown), len(shown) > 3) == ("\u20ac5 [or] so", True)


def test_sampling_16_bits_and_plain_text(lora, ask):
    greedy = ask(lora, "Hi")
    assert ask(lora, "Hi", temperature=50.0) != greedy
    assert ask(lora, "<user!>Hi<|end|><assistant>", raw=True).lstrip() == greedy
    assert json.loads(ask(lora, "Hi", precision="bf16", json=True))["answer"]["tokens"] > 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "The prompt is empty"),
        ({"piped": b"caf\xe9"}, "not UTF-8"),
        ({"piped": b"x" * (MAX_INPUT_BYTES + 1)}, "More than 1 MiB"),
        ({"prompt": "x" * 9000}, "The prompt has 9,0"),
        ({"prompt": "x", "head": "7"}, "its tip is round 2"),
        ({"prompt": "x", "device": "gpu"}, "is no device"),
        ({"prompt": "x", "device": "cuda:99"}, "Name another --device"),
        ({"prompt": "x", "temperature": float("nan")}, "cannot be nan"),
        ({"prompt": "x", "raw": True, "system": "y"}, "no place for a system message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(lora, ask, options, words):
    with pytest.raises(UsageError, match=words):
        ask(lora, **options)


def test_a_scripts_run_has_nothing_to_chat_with(ask, tmp_path):
    with pytest.raises(UsageError, match="founded by an attached script"):
        ask(MadeUpRun(tmp_path / "home").home.path, "Hi")
