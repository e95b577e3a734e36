"""What each rank of test_ranks.py runs: `python -m tests.learner.rank_scenarios FOLDER SIZE DEVICE`.

Starting ranks is slow, so one start runs every scenario, and leaves each one's result or traceback in a file.
"""

import gc
import re
import sys
import traceback
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_model
from torch import nn
from torch.profiler import ProfilerActivity, profile

import p2pd
from p2pd.core.config import NodeSettings
from p2pd.core.errors import DaemonDownError, P2pdError
from p2pd.core.learning import TrainSettings
from p2pd.learner.adapters.leaves import cast_adapters
from p2pd.learner.adapters.records import capture, reshard, restore
from p2pd.learner.builtin.models import base_model, files_in, with_adapter
from p2pd.learner.builtin.placement import place
from p2pd.learner.builtin.plan import SHARDS_A_BASE
from p2pd.learner.builtin.resume import Bookmark
from p2pd.learner.builtin.trainer import Trainer
from p2pd.learner.model_state import describe, fingerprint, named_tensors
from p2pd.learner.ranks import Ranks, is_sharded, local, topology, whole
from p2pd.learner.replica import Replica
from tests.learner import architectures, zoo
from tests.learner.scripted import ScriptedDaemon
from tests.learner.support import (
    awq_folder,
    batches_of,
    first_model,
    limit_passes,
    mixed_model,
    packed_row,
    randomize_adapters,
    tokens,
)
from tests.texts import write_text

# Two rows over three ranks leave one shard empty. Over two, so does one row, and three make them unequal.
ADAPTER = {"rank": 2}
MODELS = {
    "full": lambda folder: first_model("tiny", folder),
    "lora": lambda folder: randomize_adapters(first_model("tiny", folder, adapter=ADAPTER)),
    "dora": lambda folder: randomize_adapters(first_model("tiny", folder, adapter={"rank": 3, "dora": True})),
    "nf4": lambda folder: randomize_adapters(
        first_model("tiny", folder, adapter={"rank": 1}, model={"quantization": "nf4"})
    ),
    "awq": lambda folder: randomize_adapters(
        first_model(awq_folder(folder / "awq"), folder / "b", adapter=ADAPTER)
    ),
    "mixed": lambda folder: mixed_model(),
    "experts": lambda folder: randomize_adapters(
        with_adapter(
            architectures.experts(), {"r": 2, "target_modules": "all-linear", "modules_to_save": ["lm_head"]}
        )
    ),
}
TRAININGS = {name: (name, {}) for name in ("full", "dora", "nf4", "mixed")} | {
    "uneven": ("experts", {}),
    "muon": ("lora", {"optimizer": "muon"}),
    "checkpointed": ("mixed", {"gradient_checkpointing": True}),
    "bf16": ("mixed", {"precision": "bf16"}),
    "fp16": ("lora", {"node": {"precision": "fp16"}}),
    "awq-bf16": ("awq", {"precision": "bf16"}),  # its dense tensors are stored as float16
}


REPLICATED = ("full", "mixed", "uneven", "muon", "fp16")


def gathered(model):
    """In one exchange, since a collective for each tensor would take longer than the training."""
    tensors = named_tensors(model)
    own = {path: local(tensor).to("cpu", copy=True) for path, tensor in tensors.items()}
    if not (sharded := [path for path, tensor in tensors.items() if is_sharded(tensor)]):
        return own
    parts = [None] * topology()[1]
    dist.all_gather_object(parts, own)
    return own | {path: torch.cat([part[path] for part in parts]) for path in sharded}


def new_trainer(model, device, node=None, **settings):
    defaults = {"learning_rate": 1e-3, "warmup_steps": 0, "precision": "fp32", "max_grad_norm": 0.5}
    return Trainer(
        model, TrainSettings(**defaults | settings), device, NodeSettings(**{"shard": True} | (node or {}))
    )


def own_batches(step):
    """The ranks split one batch of six rows, so that any number of them sees the same data."""
    rank, size = topology()
    return [tokens(6, seed=2 * step + part)[rank::size] for part in range(2)]


def uneven_batches(step):
    """Answers of very different lengths, and pairs that only some of the ranks get."""
    rank, size = topology()
    rows = tokens(6, seed=step)
    batches = [
        torch.stack([row, row.where(torch.arange(16) > 14 - 2 * n, -100), torch.arange(16)])[None]
        for n, row in enumerate(rows)
    ]
    for index in (0, 4):
        batches[index] = torch.cat([batches[index], batches[index + 1]])[None, :, :2]
    return batches[rank::size]


def training(name, folder, device, shard=True):
    kind, settings = TRAININGS[name]
    node = settings.get("node", {}) | {"shard": shard}
    trainer = new_trainer(MODELS[kind](folder), device, **settings | {"node": node})
    before = gathered(trainer.model)
    for step in range(2):
        trainer.step(uneven_batches(step) if name == "uneven" else own_batches(step))
        loss = trainer.mean_loss([tokens(seed=99)])
    tensors = named_tensors(trainer.model)
    return {
        "before": before,
        "after": gathered(trainer.model),
        "loss": loss,
        "trainable": {path for path, tensor in tensors.items() if tensor.requires_grad},
        "held": {path: local(tensor).untyped_storage().nbytes() for path, tensor in tensors.items()},
        "fingerprint": fingerprint(trainer.model),
    }


def traffic(shard, folder, device):
    """How often a step of one pass and of three reduces gradients, and which rows this rank evaluates."""
    trainer, seen = new_trainer(mixed_model(), device, {"shard": shard}), []
    trainer.step([tokens(1)])
    counts = []
    names = [name for name in dir(dist) if re.match("all_reduce|reduce_scatter", name)]
    for passes in (1, 3):
        with ExitStack() as stack:
            calls = [
                stack.enter_context(patch.object(dist, name, wraps=getattr(dist, name))) for name in names
            ]
            trainer.step([tokens(1)] * passes)
        # The ranks' votes and counts are in float64.
        sent = [[*call.args, *call.kwargs.values()][0] for each in calls for call in each.call_args_list]
        counts.append(sum(tensor.dtype == torch.float32 for tensor in sent))
    embedding = trainer.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].cpu())):
        trainer.mean_loss([tokens(6)])
    return {"reductions": counts, "evaluated": torch.cat(seen)}


def stepping_down(folder, device):
    """The last replica runs out of memory, and goes on in smaller passes than the others."""
    rank, size = topology()
    trainer = new_trainer(mixed_model(), device, {"shard": False}, sequence_length=16)
    assert trainer.isolation.packs
    if rank == size - 1 and size > 1:
        limit_passes(trainer.model, tokens_=16)
    trainer.step([tokens(6)[rank::size]])
    return trainer.fit.plan.rows, gathered(trainer.model)


def unpacking(folder, device):
    """A recurrent vision-language model, of whose rows the first needs more passes than the others."""
    rank, size = topology()
    rows = [[20, 4, 4, 4], [30], [31], [32], [29], [28]]
    examples = [[tokens(1, length, seed=length)[0] for length in row] for row in rows]
    trainer = new_trainer(zoo.build("qwen3_5"), device)
    trainer.step([packed_row(row, 32) for row in examples[rank::size]])
    weight = trainer.model.get_input_embeddings().weight
    moment = trainer.optimizer.state[weight]["exp_avg"]
    return whole(local(moment), weight).cpu()


def loading(folder, device):
    """The most bytes that building and sharding a deep model allocate on the device, and its whole size."""
    stored = architectures.llama(num_hidden_layers=12).bfloat16()
    stored.config.to_json_file(folder / "config.json")
    save_model(stored, folder / "model.safetensors")  # `save_pretrained` writes on rank 0 only
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    model = base_model(files_in(folder))
    with profile(activities=activities, profile_memory=True) as profiled:
        place(model, device)
    events = sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [
        e.nbytes() for e in events if e.name() == "[memory]" and e.device_type().name.lower() == device.type
    ]
    return max(accumulate(changes)), sum(each.numel() * each.element_size() for each in model.parameters())


def refusal(action):
    try:
        action()
    except P2pdError as error:
        return error.reason


def records(folder, device):
    rank, size = topology()
    other = capture(randomize_adapters(mixed_model(), seed=1), "base")
    model = mixed_model()
    place(model, device)
    own, before = capture(model, "base"), gathered(model)
    parts = reshard([other], size)
    # Only the last rank is handed a wrong record.
    refused = refusal(lambda: restore(model, other if rank == size - 1 else parts[rank], "base"))
    unchanged = all(torch.equal(value, before[path]) for path, value in gathered(model).items())
    restore(model, parts[rank], "base")
    cast = refusal(lambda: cast_adapters(model, torch.float16))
    return {"own": own, "refused": refused, "unchanged": unchanged, "restored": gathered(model), "cast": cast}


def resuming(optimizer, folder, device):
    """Steps 0 to 3 in one go, and again with a restart after step 1."""
    text = write_text(folder / f"data-{topology()[0]}.txt")
    results = []
    with closing(Ranks()) as ranks:
        for restarted in (False, True):
            trainer = new_trainer(mixed_model(), device, optimizer=optimizer, warmup_steps=10)
            batches = batches_of(text)
            bookmark = Bookmark(folder, "0" * 64, ranks, trainer, batches)
            if restarted:
                restore(trainer.model, results.pop(0), None)
                bookmark.restore(epoch=0, round_=2)
            for step in range(2 * restarted, 4):
                trainer.step([batches.take(2)])
                if step == 1:
                    bookmark.save(epoch=0, round_=1)
                    results.append(capture(trainer.model, None))
            results.append(gathered(trainer.model) | {"random": torch.rand(1, device=device).cpu()})
    return results


def attached(wrapper, folder, device):
    """A user's own loop. Rank 0 also plays the daemon."""
    rank, _ = topology()
    daemon = ScriptedDaemon(folder / "home") if rank == 0 else None
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 5).requires_grad_(False)).to(device)
    start = gathered(model)
    if wrapper == "fsdp":
        place(model, device)
    wrapped = nn.parallel.DistributedDataParallel(model) if wrapper == "ddp" else model
    seen = {"start": start}

    def on_rank_0(action):
        return action() if daemon else None

    with p2pd.attach(wrapped, folder / "home", patience_s=0) as swarm:
        local(model[0].weight).add_(1)
        on_rank_0(lambda: daemon.order_cut())
        swarm.step(work=rank + 1, loss=float(rank))
        seen["cut"] = on_rank_0(lambda: daemon.next_report("cut"))
        local(model[0].weight).add_(0.5)
        with torch.no_grad():
            wrapped(torch.ones(1, 4, device=device))  # leaves FSDP2's gathered copy in place
        head = {"0.weight": torch.arange(8.0).view(2, 4), "0.bias": torch.zeros(2)}
        on_rank_0(lambda: daemon.order_head(head))
        swarm.step(work=0)
        seen["adopted"] = gathered(model)
        seen["evaluated"] = swarm.evaluate(lambda: wrapped(torch.ones(1, 4, device=device)).sum())
        if rank == 1:
            local(model[0].weight).fill_(torch.nan)
        on_rank_0(lambda: daemon.order_cut())
        swarm.step(work=1)
        seen["reset"] = swarm.resets, gathered(model)
        seen["refused"] = refusal(lambda: p2pd.attach(nn.Linear(1, 1), folder / "home"))
        on_rank_0(lambda: daemon.close())
        try:
            swarm.step(work=1)
        except DaemonDownError:
            seen["down"] = True
    seen["genesis"] = on_rank_0(lambda: daemon.genesis)
    return seen


def whitened_cut(folder, device):
    """What rank 0 writes after the same change to an adapter and a trainable head, however sharded."""
    model = MODELS["experts"](folder)
    place(model, device)
    specs = [spec for spec in describe(model) if spec.role != "frozen"]
    with closing(Ranks()) as ranks:
        replica, tensors = Replica(model, specs, ranks, whitens=True), named_tensors(model)
        replica.mark()
        for spec in specs:
            change = torch.randn(spec.shape, generator=torch.Generator().manual_seed(len(spec.path)))
            local(tensors[spec.path]).add_(ranks.spread(change, tensors[spec.path]))
        replica.write_delta(folder / "cut")
        return load_file(folder / "cut") if ranks.leads else None


SCENARIOS = (
    {name: partial(training, name) for name in TRAININGS}
    | {f"replicated-{name}": partial(training, name, shard=False) for name in REPLICATED}
    | {f"traffic-{shard}": partial(traffic, shard) for shard in (False, True)}
    | {"stepping-down": stepping_down}
    | {f"resume-{name}": partial(resuming, name) for name in ("adamw", "muon")}
    | {wrapper: partial(attached, wrapper) for wrapper in ("ddp", "fsdp")}
    | {"records": records, "loading": loading, "unpacking": unpacking, "whitened": whitened_cut}
)

# The others shard a frozen base.
IN_ANY_TORCH = (
    "full",
    "replicated-",
    "traffic-False",
    "stepping-down",
    "ddp",
    "fsdp",
    "loading",
    "unpacking",
)
SKIPPED = {name for name in SCENARIOS if not (SHARDS_A_BASE or name.startswith(IN_ANY_TORCH))}


def run_rank(rank: int, folder: Path, size: int, kind: str) -> None:
    device = torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    backend, meeting = "nccl" if kind == "cuda" else "gloo", (folder / "meeting").as_uri()
    dist.init_process_group(backend, meeting, timedelta(minutes=3), size, rank)
    results = {}
    for name, scenario in SCENARIOS.items():
        if name in SKIPPED:
            continue
        own = folder / f"{name}-{0 if name in ('ddp', 'fsdp') else rank}"
        own.mkdir(exist_ok=True)
        try:
            dist.barrier()
            results[name] = scenario(
                own / "files" if name.removeprefix("replicated-") in TRAININGS else own, device
            )
        except Exception:  # noqa: BLE001 - the test that asks for this scenario shows it
            results[name] = traceback.format_exc()
            break
    torch.save(results, folder / f"results-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, size, kind = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    gc.freeze()  # or each rank's collector would go through every module, again and again
    # Forking imports the libraries once for all ranks. Beside a GPU, bitsandbytes has started CUDA by now.
    method = "spawn" if torch.cuda.is_initialized() else "fork"
    torch.multiprocessing.start_processes(run_rank, (folder, size, kind), size, start_method=method)
