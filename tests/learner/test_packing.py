"""From examples to what the model is given."""

import json

import numpy as np
import pytest
import torch

from p2pd.core.config import DataSettings
from p2pd.core.errors import UsageError
from p2pd.data.dataset import Dataset
from p2pd.data.encoding import IGNORED, Encoder
from p2pd.data.examples import Example
from p2pd.data.held_out import held_out_rows
from p2pd.data.packing import Packer, work_in
from p2pd.data.tokenizer import load_tokenizer
from p2pd.learner.builtin.batches import Position
from p2pd.learner.builtin.models import files_in
from p2pd.learner.builtin.tiny import tiny_model, tiny_tokenizer
from tests.learner.rank_scenarios import new_trainer
from tests.learner.support import batches_of
from tests.texts import write_text

TURNS = [("system", "be"), ("user", "one"), ("assistant", "one"), ("user", "é?"), ("assistant", "twö")]
CHAT = Example("chat", {"messages": [{"role": role, "content": content} for role, content in TURNS]})
TAGS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
THINKS = TAGS.replace("{{ m.content", "{% if loop.last and m.role == 'assistant' %}[]{% endif %}{{ m.content")


def tokenizer_with(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def shown(tokenizer, tokens):
    return tokenizer.decode([token for token in tokens if token != IGNORED]).replace("<|end|>", "$")


def pair(prompt, completion):
    return Example("completion", [prompt, completion])


@pytest.mark.parametrize(
    ("template", "example", "text", "learnt"),
    [
        (TAGS, CHAT, "<system>be$<user>one$<assistant>one$<user>é?$<assistant>twö$", "one$twö$"),
        (THINKS, CHAT, "<system>be$<user>one$<assistant>one$<user>é?$<assistant>[]twö$", "one$[]twö$"),
        (None, CHAT, "System: be\nUser: one\nAssistant: one$\nUser: é?\nAssistant: twö$", " one$ twö$"),
        (TAGS, pair("2+2é", " 4"), "2+2é 4$", " 4$"),
    ],
    ids=["template", "reasoning", "no-template", "completion"],
)
def test_only_answers_count_in_the_loss(tmp_path, template, example, text, learnt):
    tokenizer_with(template).save_pretrained(tmp_path)
    tokenizer = load_tokenizer(files_in(tmp_path))
    (piece,) = Encoder(tokenizer, 100).pieces([example])
    assert (shown(tokenizer, piece.tokens), shown(tokenizer, piece.labels)) == (text, learnt)


def test_what_does_not_fit_or_the_template_refuses_is_counted():
    tokenizer = tokenizer_with("{{ raise_exception('No system turns') }}")
    encoder = Encoder(tokenizer, 8, skip_bad=True)
    pieces = list(encoder.pieces([pair("ab", "c"), pair("ab", "c" * 9), pair("a" * 8, "c"), CHAT]))
    assert [len(piece.tokens) for piece in pieces] == [4, 8]
    assert (encoder.truncated, encoder.empty, encoder.skipped) == (1, 1, 1)
    with pytest.raises(UsageError, match="refused by the chat template: No system turns"):
        list(Encoder(tokenizer, 8).pieces([CHAT]))
    with pytest.raises(UsageError, match=r"first 8 tokens.*`sequence_length`"):
        Packer(iter(lambda: [pair("a" * 8, "c")], None), encoder, 8).take(1)


def test_text_flows_across_rows_and_answers_stay_whole_with_little_padding():
    tokenizer = tiny_tokenizer()
    texts = [Example("passage", "ab\n\n"), Example("ending", "cd\n"), Example("text", "efghijk")]
    assert (
        shown(tokenizer, Packer([texts], Encoder(tokenizer, 4), 4).take(9).flatten()) == "ab\n\ncd\n$efghijk$"
    )
    pairs = [pair("q" * (n * 7 % 40 + 1), f"{n:03}") for n in range(300)]
    batch = Packer(([each] for each in pairs), Encoder(tokenizer, 64), 64).take(1000)
    answers = [answer for row in batch for answer in shown(tokenizer, row[1]).split("$")[:-1]]
    assert (sorted(answers), work_in(batch)) == ([f"{n:03}" for n in range(300)], 4 * 300)
    assert sum(each.characters + 1 for each in pairs) / batch[:, 0].size > 0.95


def test_examples_in_one_row_do_not_see_each_other(device):
    encoder, trainer = Encoder(tiny_tokenizer(), 32), new_trainer(tiny_model(), device)
    pairs = [pair("first", " one"), pair("the second", " two, too")]
    together, *apart = (
        torch.from_numpy(Packer([block], encoder, 32).take(1)) for block in (pairs, pairs[:1], pairs[1:])
    )
    assert trainer.mean_loss([together]) == pytest.approx(trainer.mean_loss(apart), abs=1e-5)


@pytest.mark.parametrize("kind", ["text", "pairs"])
def test_a_position_resumes_the_stream_exactly(tmp_path, kind):
    path = write_text(tmp_path / "a.txt")
    if kind == "pairs":
        records = ({"prompt": "q" * (n % 9), "completion": str(n)} for n in range(900))
        (tmp_path / "a.txt").write_text("\n".join(map(json.dumps, records)))
    first, second = batches_of(path), batches_of(path)
    first.take(37)
    second.seek(Position.model_validate_json(first.position.model_dump_json()))
    assert torch.equal(first.take(300), second.take(300))


def test_held_out_rows_are_the_same_however_saved_and_never_repeat(tmp_path):
    (tmp_path / "a.csv").write_text("text\n" + "".join(f"line {n}\n" for n in range(10)), "utf-16")
    (tmp_path / "a.json").write_text(json.dumps([f"line {n}" for n in range(10)]))
    one, other = (
        held_out_rows(
            [(Dataset(str(tmp_path / name), DataSettings()), None)], Encoder(tiny_tokenizer(), 32), 16
        )[0]
        for name in ("a.csv", "a.json")
    )
    assert (len(one), np.array_equal(one, other)) == (3, True)
