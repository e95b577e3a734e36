"""Parts of `make gpu-check`: speed and memory with NF4 and LoRA. Each side has a process of its own."""

import json
import resource
import time

import torch

from benchmarks.gpu import models
from benchmarks.gpu.sides import StockTrainer, our_trainer, random_model, with_lora
from p2pd.learner.builtin.hardware import has_bf16

MEMORY_SHARE = 0.7  # of stock's, in which p2pd's side must fit
_ROOM_FOR_7B_BYTES = 20e9  # stock needs it
_TIMED_S = 10


def stock(device, shared):
    name, config, rows, length = _job(device)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16 if has_bf16(device) else torch.float16
    config |= {"dtype": str(dtype).removeprefix("torch.")}
    trainer = StockTrainer(with_lora(random_model(config, "stock-nf4", device)), device, dtype, True)
    speed, peak_bytes = _measure(trainer, device, config, rows, length)
    (shared / "stock.json").write_text(json.dumps([speed, peak_bytes]))
    return {
        "Job": f"{name}, NF4, rank 16, {rows} rows of {length:,}, checkpointing",
        "Tokens a second": f"{speed:,.0f}",
        "Peak memory": f"{peak_bytes / 1e9:.2f} GB",
    }


def ours(device, shared):
    _, config, rows, length = _job(device)
    file = shared / "stock.json"
    stock_speed, stock_bytes = json.loads(file.read_text()) if file.exists() else (None, None)
    # Made on the host, as a base arrives, so that the plan sees the card's memory free.
    model = with_lora(random_model(config, "nf4", device)).cpu()
    limit = int(MEMORY_SHARE * stock_bytes) if stock_bytes and device.type == "cuda" else None
    trainer = our_trainer(model, device, rows, length, memory_limit=limit)
    speed, peak_bytes = _measure(trainer, device, config, rows, length)
    assert not trainer.check.warnings, trainer.check.warnings
    found = {
        "Plan": str(trainer.fit.plan),
        "Tokens a second": f"{speed:,.0f}",
        "Peak memory": f"{peak_bytes / 1e9:.2f} GB",
    }
    if device.type == "cuda":
        found["Predicted"] = f"{trainer.fit.footprint.peak_bytes(trainer.fit.plan) / 1e9:.2f} GB"
        found["Stepped down"] = "yes" if trainer.fit.warnings else "no"
    if stock_speed:
        found["Beside stock"] = (
            f"{speed / stock_speed:.2f} times its speed, in {peak_bytes / stock_bytes:.0%} of its memory"
        )
    return found


def _job(device):
    if device.type == "cpu":
        return "A small model", dict(models.SMALL), 2, 64
    if torch.cuda.get_device_properties(device).total_memory < _ROOM_FOR_7B_BYTES:
        return "Llama-1.2B", dict(models.LLAMA_1B), 2, 1024
    return "Qwen-7B", dict(models.QWEN_7B), 2, 2048


def _measure(trainer, device, config, rows, length):
    """Tokens a second after two steps to warm up, and the most memory that the process held."""
    on_gpu = device.type == "cuda"

    def run(steps):
        began = time.perf_counter()
        for _ in range(steps):
            loss = trainer.step([torch.randint(config["vocab_size"], (rows, length))])
        if on_gpu:
            torch.cuda.synchronize(device)
        return time.perf_counter() - began, loss

    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    run(1)
    steps = min(20, max(2, int(_TIMED_S / run(1)[0])))
    took_s, loss = run(steps)
    assert loss is not None and float(loss) < float("inf"), "The loss is not finite."
    resident_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return steps * rows * length / took_s, torch.cuda.max_memory_reserved(
        device
    ) if on_gpu else resident_bytes
