"""A part of `make gpu-check`: two real daemons through cuts, adopts, a kill and an export."""

import json
import math
from contextlib import closing
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from benchmarks.gpu.models import SMALL
from benchmarks.gpu.sides import AWQ_GROUP, random_awq, random_model
from p2pd.core.home import Home
from p2pd.data.encoding import Encoder
from p2pd.data.held_out import held_out_rows
from p2pd.data.mixing import held_out_sets
from p2pd.learner.builtin.plan import SHARDS_A_BASE
from p2pd.learner.builtin.tiny import tiny_tokenizer
from p2pd.learner.quantized.checkpoint import linear_shapes
from tests.harness import Cluster, finish
from tests.texts import write_text

CPU = torch.device("cpu")
TRAIN = {"learning_rate": 3e-3, "sequence_length": 64, "batch_size": 2, "warmup_steps": 2, "eval_batches": 2}
TRAIN |= {"warmup_rounds": 0}
RUNS = {
    "dense": {},
    "nf4": {"adapter": {}, "model": {"quantization": "nf4"}},
    "awq": {"adapter": {}},
    "muon": {"adapter": {}, "train": TRAIN | {"optimizer": "muon"}},
}


def write_source(config, form, folder):
    torch.manual_seed(0)
    model = random_model(config, "dense", CPU)
    tensors = {path: value.detach() for path, value in model.named_parameters()}
    if form == "awq":
        tensors = {path: value.half() for path, value in tensors.items()}
        config = config | {"dtype": "float16"}
        config["quantization_config"] = {"quant_method": "awq", "group_size": AWQ_GROUP}
        for path, shape in linear_shapes(model.model).items():
            del tensors[f"model.{path}.weight"]
            for name, value in zip(("qweight", "qzeros", "scales"), random_awq(*shape, CPU), strict=True):
                tensors[f"model.{path}.{name}"] = value
    tiny_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def two_daemons(name, folder, devices):
    """The second node has up to two GPUs: sharded in the dense and AWQ runs, and replicas in the others."""
    source = write_source(SMALL, name, folder / "source")
    records = folder / "records.jsonl"
    lines = [
        line for line in Path(write_text(folder / "a.txt", 0)).read_text().splitlines() if len(line) > 20
    ]
    records.write_text(
        "".join(json.dumps({"prompt": each[:8], "completion": each[8:28]}) + "\n" for each in lines)
    )
    text = write_text(folder / "b.txt", 1)
    run = {"train": TRAIN, "rounds": {"window": "1s", "count": 1000, "min_peers": 2}} | RUNS[name]
    run["model"] = run.get("model", {}) | {"source": source}
    with closing(Cluster(folder)) as cluster:
        one = cluster.found("--data", records, "--devices", devices[0], **run).start()
        two = cluster.join("--data", text, "--eval-data", text, "--devices", ",".join(devices[:2]))
        two.configure(shard=name == "dense" or (name == "awq" and SHARDS_A_BASE))
        two.start().wait_round(2)
        two.kill()
        two.start().wait(lambda status: status["learner"]["steps"], "a step after the kill")
        statuses = [node.wait_round(two.status()["round"] + 2) for node in (one, two)]
        one.cli("amend", "--count", statuses[1]["round"] + 3)
        last = finish([one, two])
        two.cli("export", folder / "out", *(() if name == "dense" else ("--merged",)))
        losses = [head["eval_loss"] for head in two.heads() if head["eval_loss"]]
    used = [each["device"] for status in statuses for each in status["learner"]["devices"]]
    assert used == [devices[0], *devices[:2]], f"The learners used {used}."
    for node, status in zip((one, two), statuses, strict=True):
        assert "Traceback" not in node.log(), node.log()[-3000:]
        assert not status["learner"]["restarts"], status["learner"]["last_error"]
        assert not [each for each in status["warnings"] if " is off on " in each], status["warnings"]
    exported = _loss_by_stock(folder / "out", Home(two.home).settings())
    untrained = math.log(SMALL["vocab_size"])
    assert losses[-1] < untrained - 0.1, f"The held-out loss is {losses[-1]:.3f}, from about {untrained:.3f}."
    assert abs(exported - losses[-1]) < 0.03, (
        f"The export's loss is {exported:.3f}, and the learner's was {losses[-1]:.3f}."
    )
    return {
        "Devices": f"{used[0]}, and {' with '.join(used[1:])}",
        "Rounds, to one last head": last["round"],
        "Held-out loss": f"{losses[0]:.3f} to {losses[-1]:.3f}",
        "The export's, by stock transformers": f"{exported:.3f}",
    }


def _loss_by_stock(export, node):
    """On the rows that the learner holds out."""
    encoder = Encoder(tiny_tokenizer(), TRAIN["sequence_length"])
    (sample,) = held_out_rows(held_out_sets(node), encoder, TRAIN["eval_batches"] * TRAIN["batch_size"])
    rows = torch.from_numpy(sample)
    with torch.no_grad():
        return float(AutoModelForCausalLM.from_pretrained(export).float()(input_ids=rows, labels=rows).loss)
