"""Several datasets on a node, the held-out split, and preference training in real daemons."""

import json
import re
from contextlib import ExitStack

import pytest
import torch

from p2pd.core.config import NodeSettings, RunFile
from p2pd.core.config_reader import check_settings
from p2pd.core.errors import UsageError
from p2pd.core.home import Home
from p2pd.data.encoding import IGNORED, Encoder
from p2pd.data.held_out import held_out_rows
from p2pd.data.mixing import held_out_sets, training_sets
from p2pd.data.spool import Spool, spooling
from p2pd.learner.builtin.batches import Batches, Position
from p2pd.learner.builtin.data_check import check_before_founding
from p2pd.learner.builtin.tiny import tiny_tokenizer
from p2pd.store.store import Store
from tests.data.chats import assistant, call, template, user, write_lines
from tests.swarm.ordeals import end_soon


def node_with(**table):
    return check_settings(table, NodeSettings, "node.toml")


def batches_of(node, folder):
    files = [folder / f"{index}.sqlite" for index in range(len(node.datasets))]
    with ExitStack() as stack:
        for dataset, file in zip(training_sets(node), files, strict=True):
            stack.enter_context(spooling(dataset, file, 128))
    shares = [each.share for each in node.datasets]
    return Batches(list(map(Spool, files)), shares, Encoder(tiny_tokenizer(), 64), "run", "peer")


def learnt(batch):
    labels = batch[..., 1, :].flatten()
    return tiny_tokenizer().decode(labels[labels != IGNORED].tolist(), skip_special_tokens=True)


@pytest.fixture
def tables(tmp_path):
    write_lines(tmp_path / "a.jsonl", *({"prompt": f"{n:30}", "completion": "aaaaaaaaa"} for n in range(900)))
    (tmp_path / "b.csv").write_text("q,r\n" + "".join(f"{n:030},bbbbbbbbb\n" for n in range(100)))
    fields = {"prompt": "q", "completion": "r"}
    return [{"path": str(tmp_path / "a.jsonl")}, {"path": str(tmp_path / "b.csv"), "fields": fields}]


@pytest.mark.parametrize(("shares", "wanted"), [((1, 3), 0.75), ((None, None), 0.1)])
def test_each_dataset_has_its_share_of_the_work_or_else_that_of_its_size(tmp_path, tables, shares, wanted):
    data = [table | {"share": share} for table, share in zip(tables, shares, strict=True)]
    node = node_with(data=data, eval_split="20%")
    text = learnt(batches_of(node, tmp_path).take(600))
    assert text.count("b") / len(text) == pytest.approx(wanted, abs=0.03)
    (rows,) = held_out_rows(held_out_sets(node), Encoder(tiny_tokenizer(), 64), 4)
    assert set(learnt(rows)) <= {"a", "b"} and len(rows) == 4


def test_a_restart_goes_on_in_every_dataset_and_keeps_the_pairs_in_hand(tmp_path, tables):
    write_lines(
        tmp_path / "c.jsonl", *({"prompt": f"{n}", "chosen": "c", "rejected": "d"} for n in range(900))
    )
    node = node_with(data=[*tables, str(tmp_path / "c.jsonl")])
    first, second = batches_of(node, tmp_path), batches_of(node, tmp_path)
    assert {first.take(4).ndim for _ in range(40)} == {3, 4}
    second.seek(Position.model_validate_json(first.position.model_dump_json()))
    assert second.resumed and second.position == first.position and first.position.pairs_in_hand
    assert torch.equal(first.take(1), second.take(1))


def test_a_split_keeps_each_prompt_on_one_side_however_the_file_changes(tmp_path):
    records = [{"messages": [user(f"{n // 2}?"), assistant(f"{n}.")]} for n in range(2000)]

    def sides(records, share=0.1):
        node = node_with(data=str(write_lines(tmp_path / "a.jsonl", *records)), eval_split=share)
        datasets = training_sets(node)[0], held_out_sets(node)[0][0]
        return [{example.prompt[0] for example in dataset} for dataset in datasets]

    trained, held_out = sides(records)
    assert (len(trained) + len(held_out), len(trained | held_out)) == (1000, 1000)
    assert 70 < len(held_out) < 130
    assert sides(records[:999:-1])[1] <= held_out
    for share, sizes in ((1e-6, [29, 1]), (1 - 1e-6, [1, 29])):
        trained, held_out = sides(records[:60], share)
        assert [len(trained), len(held_out)] == sizes and not trained & held_out
    with pytest.raises(UsageError, match="has only one prompt"):
        sides(records[:2])


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"data": [{"path": "a", "share": 1}, "b"]}, "every dataset a `share`, or none"),
        ({"data": ["a", "a"]}, "names one dataset twice"),
        ({"data": [{"path": "a", "shar": 1}]}, "Did you mean `data.share`?"),
        ({"data": [{"path": "a", "share": 0}]}, "data.0.share: Input should be greater than 0"),
        ({"data": "a", "eval_split": 5}, 'such as 0.05 or "5%"'),
        ({"data": "a", "eval_split": 0.1, "eval_data": "b"}, "`eval_data` or `eval_split`, not both"),
    ],
)
def test_a_mistake_in_the_datasets_is_named(table, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        node_with(**table)


@pytest.mark.parametrize("train", [{"dpo_beta": 0.2}, {"template_arguments": {"enable_thinking": False}}])
def test_protocol_1_refuses_the_settings_that_it_lacks(train):
    (name,) = train
    assert name.encode() not in check_settings({"name": "x"}, RunFile, "run.toml").shared().encode()
    with pytest.raises(UsageError, match=f"cannot express `train.{name}`"):
        check_settings({"name": "x", "protocol": 1, "train": train}, RunFile, "run.toml")


@pytest.mark.slow
def test_a_node_learns_preferences_beside_chats_and_says_what_it_leaves_out(cluster):
    folder = cluster.folder
    pairs = ({"prompt": [user(f"{n}?")], "chosen": "Yes.", "rejected": "Never!"} for n in range(200))
    chats = [{"id": n, "messages": [user(f"{n}!"), assistant("Yes.", reasoning="So.")]} for n in range(200)]
    calling = {"messages": [user("Tide?"), assistant("", tool_calls=[call("Ayr")])]}
    write_lines(folder / "pairs.jsonl", *pairs)
    write_lines(folder / "chats.jsonl", *chats, calling)
    (folder / "own.jinja").write_text(template())
    data = "--data", folder / "pairs.jsonl", "--data", folder / "chats.jsonl", "--share", 2, "--share", 1
    run = {
        "model": {"source": "tiny", "chat_template": "own.jinja"},
        "train": {"sequence_length": 64, "learning_rate": 3e-3, "warmup_steps": 0, "warmup_rounds": 0},
        "rounds": {"window": "1s"},  # no end yet, since the warning goes with the learner
    }
    with pytest.raises(AssertionError, match=r"Found a run with an \[adapter\] table"):
        cluster.found(*data, **run)
    node = cluster.found(*data, "--eval-split", "10%", adapter={}, **run)
    with Store(home := Home(node.home)) as store:
        settings = store.ledger.manifest().settings
    with pytest.raises(UsageError, match=r"chats\.jsonl, line 201, has a tool call in message 2"):
        check_before_founding(home.settings(), settings)

    node.configure(skip_bad_records=True)
    node.start().wait(lambda status: "leaves out the reasoning" in str(status["warnings"]))
    end_soon([node])
    node.wait(lambda _: node.heads()[-1]["eval_loss"])
    heads = json.loads(node.cli("heads", "--json").stdout)
    assert (heads[0]["eval_wins"], heads[-1]["eval_wins"]) == (0, 1)
    assert "100% of the held-out pairs" in node.cli("status").stdout
    assert "chats.jsonl are not used: id" in node.log()
