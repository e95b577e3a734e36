"""What an export holds beside its weights: the tokenizer, templates, stop tokens and the model card."""

import json
import re
import tomllib
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard as HubCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file
from transformers import AutoTokenizer, GenerationConfig

from p2pd.core.keys import Key
from p2pd.core.learning import TrainSettings
from p2pd.core.manifest import Manifest
from p2pd.data.tokenizer import save_missing_template, save_tokenizer
from p2pd.learner.builtin.genesis import make_genesis
from p2pd.learner.builtin.models import files_in
from p2pd.learner.builtin.tiny import tiny_tokenizer
from p2pd.learner.export import Export
from p2pd.learner.link import DaemonLink
from p2pd.learner.model_card import ModelCard, card_name
from p2pd.learner.stop_tokens import StopTokens
from tests.data.chats import CALLS
from tests.harness import finish
from tests.learner import zoo
from tests.learner.support import TRAIN, written
from tests.learner.watched import plain_environment

pytestmark = pytest.mark.slow

TURNS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|turn|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
END, TURN = 0, 256


def chat_tokenizer(template=None):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


@pytest.fixture
def founded(new_daemon, tmp_path):
    """The files and the manifest of a run at round 0."""

    def found(source="tiny", **run):
        daemon = new_daemon({"model": {}, "train": TRAIN, **run}, model_source=source)
        with DaemonLink(daemon.home) as link:
            node = daemon.home.settings()
            make_genesis(link, daemon.settings, node, tmp_path / "scratch", torch.device("cpu"))
        return daemon.head_files(), Manifest(version=2, owner=Key.generate().public, settings=daemon.settings)

    return found


@pytest.mark.parametrize(
    ("template", "generation", "ids", "phrases"),
    [
        (None, None, END, []),
        (TURNS, None, [END, TURN], []),
        (TURNS, {"eos_token_id": [7, TURN, 9999]}, [7, TURN, END], []),
        ({"default": TURNS.replace("<|turn|>", "<|end|>"), "tool_use": TURNS}, None, [END, TURN], []),
        (TURNS.replace("<|turn|>", "<|im_end|>"), None, END, ["<|im_end|>"]),
        (TURNS.replace("<|turn|>", CALLS.replace("{% endfor", "</call>{% endfor")), None, END, []),
    ],
    ids=["no-template", "base-model", "its-own", "named", "several-tokens", "not-between-two-calls"],
)
def test_an_export_stops_where_its_training_did(tmp_path, template, generation, ids, phrases):
    save_tokenizer(chat_tokenizer(template), tmp_path)
    if generation:
        (tmp_path / "generation_config.json").write_text(json.dumps(generation | {"repetition_penalty": 1.1}))
    stops = StopTokens.of(files_in(tmp_path), TrainSettings())
    stock = GenerationConfig.from_pretrained(written(tmp_path / "out", stops.write))
    assert (stock.eos_token_id, stops.phrases) == (ids, phrases)
    assert (stock.repetition_penalty == 1.1) == bool(generation)


@pytest.mark.parametrize(
    ("template", "prompt"), [(None, "User: Hi\nAssistant:"), (TURNS, "<user>Hi<|turn|><assistant>")]
)
def test_an_export_prompts_as_its_training_did(tmp_path, template, prompt):
    save_tokenizer(chat_tokenizer(template), tmp_path)
    save_missing_template(files_in(tmp_path), tmp_path)
    stock, asked = AutoTokenizer.from_pretrained(tmp_path), [{"role": "user", "content": "Hi"}]
    assert stock.apply_chat_template(asked, add_generation_prompt=True, tokenize=False) == prompt


def test_named_templates_reach_stock_transformers(founded, tmp_path):
    templates = {"default": TURNS, "tool_use": "TOOLS" + TURNS}
    source = zoo.checkpoint("llama", tmp_path / "source")
    chat_tokenizer(templates).save_pretrained(source)
    export = Export(founded(source, adapter={})[0])
    out = written(tmp_path / "out", export.adapter, export.base)
    for folder in (out, out / "base"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == templates


@pytest.mark.parametrize(("merged", "relation"), [(False, "adapter"), (True, "finetune")])
def test_the_card_names_the_base_the_settings_and_the_head(founded, tmp_path, merged, relation):
    files, manifest = founded(adapter={"rank": 3}, model={"quantization": "nf4"})
    files = replace(files, genesis=files.genesis.replace(base=files.genesis.base.replace(id="org/tiny-1.5")))
    ModelCard(files, manifest, merged, eval_loss=1.25).write(tmp_path / "README.md")
    card = HubCard.load(tmp_path / "README.md")
    assert (card.data.base_model, card.data["base_model_relation"]) == ("org/tiny-1.5", relation)
    assert card.data.library_name == ("transformers" if merged else "peft")
    assert all(fact in card.text for fact in (files.signed.head.id, "round 0", "NF4", "1.2500"))
    settings = tomllib.loads(fences(card.text)["toml"])
    assert (settings["adapter"]["rank"], settings["train"]["learning_rate"]) == (3, TRAIN["learning_rate"])


def fences(text):
    return {token.info: token.content for token in MarkdownIt().parse(text) if token.type == "fence"}


def test_an_owners_words_stay_text_in_the_card(founded, tmp_path):
    words = "`` <img src=x> [a](b) ```"
    files, manifest = founded(name=words, adapter={})
    base = files.genesis.base.replace(id=f'x"\n```\n---\n# {words}\x1b')
    ModelCard(replace(files, genesis=files.genesis.replace(base=base)), manifest).write(tmp_path / "card.md")
    card = HubCard.load(tmp_path / "card.md")
    html = MarkdownIt().render(card.text)
    assert set(re.findall(r"<(\w+)", html)) == {"h1", "h2", "p", "ul", "li", "code", "pre"}
    assert (html.count("<h1"), html.count("<pre"), "\x1b" in html, card.data.base_model) == (
        1,
        2,
        False,
        None,
    )
    assert base.id in compile(fences(card.text)["python"], "card", "exec").co_consts


def test_a_card_replaces_an_earlier_one_but_not_the_users_readme(founded, tmp_path):
    ModelCard(*founded()).write(tmp_path / card_name(tmp_path))
    assert card_name(tmp_path) == "README.md"
    (tmp_path / "README.md").write_text("My project")
    assert card_name(tmp_path) == "MODEL_CARD.md"


def test_a_card_says_that_a_text_model_has_no_vision_tower(founded, tmp_path):
    assert "text model only" in ModelCard(*founded(zoo.checkpoint("qwen3_5_text", tmp_path / "a"))).caveat


@pytest.mark.long
def test_a_vision_language_base_learns_a_template_and_its_card_loads_it(cluster, tmp_path, monkeypatch):
    source = zoo.checkpoint("qwen3_5", tmp_path / "source")
    chat_tokenizer().save_pretrained(source)
    (tmp_path / "source/preprocessor_config.json").write_text('{"patch_size": 4}')
    (tmp_path / "turns.jinja").write_text(TURNS)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 200)
    node = cluster.found(
        "--data",
        tmp_path / "chats.jsonl",
        model={"source": source, "chat_template": str(tmp_path / "turns.jinja")},
        train=TRAIN | {"learning_rate": 0.01, "decay": "none", "warmup_rounds": 0},
        merge={"rule": "mean", "root_ema": 1.0, "momentum": 0.0},  # so that any number of rounds will do
        rounds={"window": "1s", "work": 1200, "min_peers": 1},
    )
    node.start()
    finish([node])
    out = tmp_path / "out"
    assert "Only the language model" in node.cli("export", out, env=plain_environment()).stdout

    monkeypatch.chdir(out)
    loaded = {}
    exec(fences((out / "README.md").read_text())["python"], loaded)
    model, tokenizer = loaded["model"], loaded["tokenizer"]
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "Yo<|turn|>"
    before, after = (load_file(folder / "model.safetensors") for folder in (tmp_path / "source", out))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) == ("visual" in name) for name in before)
    assert (out / "preprocessor_config.json").read_text() == '{"patch_size": 4}'
