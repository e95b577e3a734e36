"""Whole runs of real daemons and real learners, through the command line."""

import json
import re
import tomllib

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from peft import PeftModel
from safetensors.torch import load_file

from p2pd import adapters
from p2pd.core.budget import UNITS
from p2pd.core.home import Home
from p2pd.learner.builtin.models import base_model, files_in
from p2pd.learner.builtin.placement import place
from p2pd.learner.builtin.plan import SHARDS_A_BASE
from p2pd.store.store import Store
from tests.harness import PATIENCE_S, ROOT, finish
from tests.learner import architectures
from tests.learner.support import NEEDS_TWO_GPUS, TRAIN, awq_folder, edit, saved
from tests.learner.watched import plain_environment, start_watched, steps
from tests.texts import write_text

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
VOCABULARY = 16384  # makes a tiny model's base far larger than a round's messages
SMOL = "HuggingFaceTB/SmolLM2-135M"


def wide_source(kind, folder):
    if kind == "nf4":
        model = architectures.llama()
        model.resize_token_embeddings(VOCABULARY, mean_resizing=False)
        return saved(model, folder)

    def widen(tensors):
        for path in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
            tensors[path] = tensors[path].repeat(VOCABULARY // len(tensors[path]), 1)

    edit(awq_folder(folder), widen)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": VOCABULARY}))
    return str(folder)


def example(name, **changes):
    """The tables of an example run, with some settings changed."""
    tables = tomllib.loads((ROOT / f"configs/{name}.toml").read_text())
    del tables["name"]
    if "count" in changes.get("rounds", {}):
        tables["rounds"] = {name: value for name, value in tables["rounds"].items() if name not in UNITS}
    return tables | {table: tables.get(table, {}) | settings for table, settings in changes.items()}


def authors(head):
    return {candidate["peer_id"] for candidate in head["candidates"]}


def held_out_loss(model, tokenizer_folder, file):
    ids = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)(file.read_text()[:20_000])["input_ids"]
    rows = torch.tensor([ids[start : start + 64] for start in range(0, 3200, 400)])
    with torch.no_grad():
        return float(model.eval()(input_ids=rows, labels=rows).loss)


@pytest.mark.parametrize(
    "devices",
    [("cpu", "cpu,cpu"), pytest.param(("cuda:0", "cuda:0,cuda:1"), marks=NEEDS_TWO_GPUS)],
    ids=["cpu", "cuda"],
)
@pytest.mark.parametrize(
    ("kind", "optimizer"), [("nf4", "AdamW"), pytest.param("awq", "ShardedMuon", marks=pytest.mark.long)]
)
def test_one_rank_and_two_train_a_quantised_base_together(cluster, tmp_path, kind, optimizer, devices):
    rounds = 4
    run = example(
        kind,
        model={"source": wide_source(kind, tmp_path / "source")},
        adapter={"rank": 3},
        train=TRAIN | {"batch_size": 1, "gradient_accumulation": 2},
        rounds={"window": "1s", "count": rounds, "min_peers": 2},
    )
    texts = [write_text(tmp_path / f"{part}.txt", part) for part in range(3)]
    one = start_watched(cluster.found("--data", texts[0], "--devices", devices[0], **run))
    two = cluster.join("--data", texts[1], "--eval-data", texts[2], "--devices", devices[1])
    two.configure(shard=kind == "awq" and SHARDS_A_BASE)
    start_watched(two)
    for node in (one, two):  # the second's ranks start only after the first has founded the run
        node.wait(lambda status: status["learner"]["steps"], "a first step")

    last = finish([one, two])

    heads = two.heads()
    # Not in every head: a node in the middle of a long step counts towards `min_peers` without a candidate.
    assert set().union(*map(authors, heads)) == {one.peer_id, two.peer_id} and len(heads) == 1 + rounds
    for node, rank in ((one, 0), (two, 0), (two, 1)):
        seen = {(each["optimizer"], each["frozen"], each["kernels"]) for each in steps(node, rank)}
        assert seen == {(optimizer, steps(node, rank)[0]["frozen"], False)}
    assert steps(two, 0)[0]["batch"] != steps(two, 1)[0]["batch"]
    assert not one.events("learner says")
    assert not two.events("learner says")

    bases = []
    for node in (one, two):
        with Store(Home(node.home)) as store:
            bases.append(store.head_files().base["model.safetensors"])
            chain = list(store.ledger.chain(None))
    delta_sizes = [signed.candidate.delta.length for entry in chain for signed in entry.signed.candidates]
    assert bases[0].read_bytes() == bases[1].read_bytes()
    source, base = load_file(tmp_path / "source/model.safetensors"), load_file(bases[1])
    assert all(
        torch.equal(base[path], source[path]) for path in source if kind == "awq" or "proj" not in path
    )

    records = json.loads(two.cli("adapters", "--json").stdout)
    assert [record["artifact"] for record in records] == [head["artifact"] for head in heads]
    assert records[-1]["layers"] == {f"{kind}+lora": 14, "dense": 1}
    assert records[-1]["authors"] == sorted(authors(heads[-1]))
    assert re.search(rf"^{rounds} +{last['artifact'][:12]} +float32", two.cli("adapters").stdout, re.M)
    assert (
        adapters.of_head(rounds, two.home).values.keys()
        == load_file(two.artifact_file(last["artifact"])).keys()
    )
    assert max(delta_sizes) < records[-1]["size_bytes"]
    # The base crosses once. All else, over the whole run, is a fraction of it.
    (link,), base_bytes = two.peers(), bases[1].stat().st_size
    assert base_bytes < link["sent_bytes"] + link["received_bytes"] < 1.5 * base_bytes

    done = two.cli("export", tmp_path / "merged", "--merged", "--with-base", env=plain_environment())
    assert (
        done.stderr == f"warning: Merging dequantises the {kind.upper()} base into a larger, dense model.\n"
    )
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    place(before := base_model(files_in(tmp_path / "merged/base")), torch.device("cpu"))
    losses = [held_out_loss(model, tmp_path / "merged", tmp_path / "2.txt") for model in (merged, before)]
    assert losses[0] < losses[1]
    assert any(head["eval_loss"] for head in heads)


def documented_scripts():
    page = (ROOT / "docs/own-code.md").read_text()
    return dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.S))


@pytest.mark.long
def test_the_documented_scripts_share_a_run_alone_under_ddp_and_under_fsdp2(cluster, tmp_path):
    scripts = documented_scripts()
    scripts["ddp.py"], swapped = re.subn(
        r"fully_shard\(model\) +# or: (.*)", r"\1", scripts["sharded.py"], count=1
    )
    assert swapped
    owner = cluster.found(**example("own-code", rounds={"window": "1s", "count": 4, "min_peers": 3})).start()
    nodes = [owner, *cluster.grow(2)]
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    running = []
    for node, name in zip(nodes, ("sharded.py", "ddp.py", "train.py"), strict=True):
        (script := tmp_path / name).write_text(scripts[name])
        env = plain_environment(P2PD_HOME=str(node.home), CUDA_VISIBLE_DEVICES="")
        running.append(node.spawn(*(() if name == "train.py" else torchrun), script, env=env))

    finish(nodes)

    assert [process.wait(PATIENCE_S) for process in running] == [0, 0, 0]
    heads = owner.heads()
    assert set().union(*map(authors, heads)) == {node.peer_id for node in nodes}
    first, last = ([each["loss"] for each in head["candidates"]] for head in (heads[1], heads[-1]))
    assert min(last) < max(first)
    assert "no adapter" in owner.cli("adapters", check=False).stderr
    owner.cli("export", tmp_path / "out")
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    model.load_state_dict(load_file(tmp_path / "out/model.safetensors"))


@pytest.mark.long
def test_three_nodes_fine_tune_a_real_model(cluster, tmp_path):
    try:
        snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"], etag_timeout=30)
    except Exception as error:  # noqa: BLE001 - the hub's client raises those of its HTTP library too
        pytest.skip(f"{SMOL} cannot be had from the hub: {type(error).__name__}")
    run = example(
        "lora",
        train={"batch_size": 1, "sequence_length": 64, "warmup_steps": 0, "learning_rate": 1e-3},
        rounds={"window": "5s", "count": 2},
    )
    texts = [write_text(tmp_path / f"{part}.txt", part) for part in range(4)]
    nodes = [cluster.found("--data", texts[0], **run).start()]
    nodes += [cluster.join("--data", text).start() for text in texts[1:3]]
    nodes[0].wait(lambda status: status["round"] == 2, "the last round", timeout_s=500)

    finish(nodes)

    assert set().union(*map(authors, nodes[0].heads())) == {node.peer_id for node in nodes}
    nodes[2].cli("export", tmp_path / "out")
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    before = held_out_loss(base, tmp_path / "out", tmp_path / "3.txt")
    after = held_out_loss(
        PeftModel.from_pretrained(base, tmp_path / "out"), tmp_path / "out", tmp_path / "3.txt"
    )
    assert after < before
