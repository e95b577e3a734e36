"""`make bench-learner`: the learner's figures that need no GPU. Name parts to run only those."""

import argparse
import copy
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from p2pd.learner.libraries import tame_libraries

tame_libraries()

import torch  # noqa: E402
from transformers import AutoModelForCausalLM  # noqa: E402

from benchmarks.gpu import models  # noqa: E402
from benchmarks.gpu.counting import CPU, Count, count_ours, count_stock, moved_bytes  # noqa: E402
from benchmarks.gpu.sides import StockTrainer, our_trainer, random_model, with_lora  # noqa: E402
from benchmarks.gpu.swarms import write_source  # noqa: E402
from p2pd.learner.muon import ShardedMuon, updates  # noqa: E402
from tests.harness import Cluster  # noqa: E402
from tests.texts import write_text  # noqa: E402

CUDA_BYTES = 600_000_000  # left for CUDA itself


def memory():
    for name, config, form, length, card_gb in (
        ("Llama-8B, NF4, rank 16, 4 rows of 2,048", models.LLAMA_8B, "nf4", 2048, 12),
        ("Llama-1.2B, every weight, 4 rows of 512", models.LLAMA_1B, "dense", 512, 24),
    ):
        free_bytes = card_gb * 10**9 - CUDA_BYTES
        count, fit = count_ours(config, form, 4, length, lora=form != "dense", free_bytes=free_bytes)
        predicted_gb = fit.footprint.peak_bytes(fit.plan) / 1e9
        print(f"{name}, on {card_gb} GB: {fit.plan}")
        print(f"  counted {count.peak_bytes / 1e9:.1f} GB, predicted {predicted_gb:.1f} GB")
    stock_gb = count_stock(models.LLAMA_8B, 4, 2048).peak_bytes / 1e9
    print(f"Stock QLoRA with checkpointing, on the first of these: counted {stock_gb:.1f} GB")


def traffic():
    def ours(form, **options):
        return lambda config: count_ours(config, form, 2, 2048, gradient_checkpointing=True, **options)[0]

    stock = moved_bytes(lambda config: count_stock(config, 2, 2048), models.QWEN_7B)
    print(
        f"Bytes outside products, Qwen-7B at 2 x 2,048 with checkpointing: stock QLoRA {stock / 1e9:.0f} GB"
    )
    for name, count in (
        ("NF4", ours("nf4")),
        ("AWQ", ours("awq")),
        ("AWQ, plain", ours("awq", compiled=False)),
    ):
        moved = moved_bytes(count, models.QWEN_7B)
        print(f"  {name}: {moved / 1e9:.0f} GB, {moved / stock:.2f} of stock")


def muon():
    model = with_lora(random_model(models.SMALL | {"num_hidden_layers": 28}, "dense", CPU))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None
    optimizer = ShardedMuon(model)
    optimizer.step()
    for name, devices in (("one by one", ()), ("in stacks", ("cpu",))):
        with patch.object(updates, "STACKING_DEVICES", devices), Count() as count:
            optimizer.step()
        print(f"Muon on 392 LoRA matrices, {name}: {count.operations:,} operations")


def resident():
    """Of a real learner under its daemon, with nothing set but the rows."""
    with tempfile.TemporaryDirectory() as name:
        folder, cluster = Path(name), Cluster(Path(name))
        source = write_source(models.WIDE_VOCABULARY, "dense", folder / "source")
        texts = [write_text(folder / f"{part}.txt", part) for part in range(2)]
        train = {"batch_size": 2, "sequence_length": 1024, "eval_batches": 1}
        node = cluster.found(
            "--data", texts[0], "--eval-data", texts[1], model={"source": source}, train=train
        )
        try:
            pid = node.start().wait_round(2)["learner"]["pid"]
            lines = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        finally:
            cluster.close()
        model = AutoModelForCausalLM.from_pretrained(source)
    peak_gb = int(lines["VmHWM"].split()[0]) * 1024 / 1e9
    print(f"150,000 tokens, rows of 2 x 1,024: the learner's peak is {peak_gb:.2f} GB")
    batch = torch.randint(150_000, (2, 1024), generator=torch.Generator().manual_seed(0))
    stock = StockTrainer(copy.deepcopy(model), CPU, torch.float32, False)
    with Count() as count:
        (wanted := stock.loss(batch)).backward()
    ours = our_trainer(model, CPU, 2, 1024)
    ours.mean_loss([batch[:, :8]])
    (found := ours.forward.loss(batch, 1.0)).backward()
    gradients = [
        torch.cat([each.grad.flatten() for each in side.model.parameters()]) for side in (ours, stock)
    ]
    error = (gradients[0] - gradients[1]).norm() / gradients[1].norm()
    print(f"  loss {found:.6f}, and stock {wanted:.6f}; the gradients differ by {error:.1e} of their norm")
    print(f"  stock's tensors alone take {count.peak_bytes / 1e9:.2f} GB")


def speed(rows=2, length=256, turns=6):
    """By CPU time, with the sides taking turns."""
    base = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    model = with_lora(base)
    sides = [
        StockTrainer(copy.deepcopy(model), CPU, torch.float32, False),
        our_trainer(model, CPU, rows, length),
    ]
    times = [[], []]
    for turn in range(turns + 1):
        batch = torch.randint(49152, (rows, length), generator=torch.Generator().manual_seed(turn))
        for index in (0, 1) if turn % 2 else (1, 0):
            began = time.process_time()
            sides[index].step([batch])
            times[index] += [time.process_time() - began] if turn else []
    stock, ours = (rows * length / statistics.median(each) for each in times)
    ratios = [theirs / own for theirs, own in zip(*times, strict=True)]
    print(f"LoRA on SmolLM2-135M, {rows} x {length}: {ours:.0f} tokens a second, and stock {stock:.0f}")
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {turns} turns"
    print(f"  {statistics.median(ratios):.2f} times stock ({spread})")


PARTS = {part.__name__: part for part in (memory, traffic, muon, resident, speed)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    torch.set_num_threads(1)
    for name in names:
        PARTS[name]()
