"""Loading and merging large files, against whole-tensor float64 torch in the same run.

    python -m benchmarks.tensors [--megabytes 1000] [--repeats 3] [--folder DIR] [--only PART]

Each measurement is a fresh process. Its imports are not timed, and its inputs are in the page cache.
Times are medians. CPU time sums all threads, user and system, and suffers less on a busy machine.
Private memory is the peak growth of RssAnon, sampled from outside every 10 ms.
Needs Linux, 7 times the size on disk, and 8 times the size in memory.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401 - p2pd imports it when first needed, which would be timed
import numpy as np

from p2pd import weights
from p2pd.core.genesis import TensorSpec
from p2pd.core.manifest import Codec, MergeSettings
from p2pd.tensors import exchange, native
from p2pd.tensors.codecs import CODECS
from p2pd.tensors.merge import Merge
from p2pd.tensors.safetensors_file import Writer
from p2pd.tensors.state import Entry

SHARES = (1.0, 2.0, 3.0, 4.0)
SHAPE = (2500, 5000)  # 50 MB of float32, as a matrix of a model with a few billion parameters
TENSOR_MEGABYTES = math.prod(SHAPE) * 4 // 10**6

Task = Callable[[Path], Callable[[], object]]  # does its imports, and returns the work to time


class Result(NamedTuple):
    wall_s: float
    cpu_s: float
    private_bytes: int


def models(folder: Path) -> list[Path]:
    return [folder / f"{number}.safetensors" for number in range(len(SHARES) + 1)]


def make_models(folder: Path, megabytes: int) -> None:
    entries = [Entry(f"layers.{i}.weight", "F32", SHAPE) for i in range(megabytes // TENSOR_MEGABYTES)]
    rng = np.random.default_rng(0)
    folder.mkdir()
    for path in models(folder):
        with Writer(path, entries) as writer:
            for entry in entries:
                writer.put(entry.path, rng.random(SHAPE, np.float32))


def specs_of(folder: Path) -> tuple[TensorSpec, ...]:
    return weights.inventory(models(folder)[0]).specs


def load(folder: Path) -> Callable[[], object]:
    def work() -> object:
        tensors = weights.load(models(folder)[0])
        return tensors, [array.max() for array in tensors.values()]

    return work


def convert(folder: Path) -> Callable[[], object]:
    return partial(weights.save, models(folder)[0], folder / "out.bpk")


def describe(folder: Path) -> Callable[[], object]:
    return partial(weights.describe, models(folder)[0])


def merge(folder: Path) -> Callable[[], object]:
    def work() -> None:
        base, *others = map(weights.load, models(folder))
        Merge(base, list(zip(others, SHARES, strict=True))).to_file(folder / "out")

    return work


def merge_with_torch(folder: Path) -> Callable[[], object]:
    """What one writes by hand. Like `merge`, it uses every core, and leaves its file unsynced."""
    import torch
    from safetensors.torch import load_file, save_file

    torch.set_num_threads(len(os.sched_getaffinity(0)))

    def work() -> None:
        base, *others = map(load_file, models(folder))
        merged = {}
        for path, tensor in base.items():
            start = tensor.double()
            moved = sum(w * (other[path].double() - start) for other, w in zip(others, SHARES, strict=True))
            merged[path] = (start + moved / sum(SHARES)).float()
        save_file(merged, folder / "out")

    return work


def encode(codec: Codec, number: int, folder: Path) -> Callable[[], object]:
    source, out = models(folder)[number], folder / f"delta{number}"
    residuals = {"residual_in": models(folder)[0], "residual_out": folder / "out-residual"}
    return partial(exchange.encode_delta, source, out, specs_of(folder), codec, **residuals)


def screen(codec: Codec, folder: Path) -> Callable[[], object]:
    return partial(exchange.screen_delta, folder / "delta1", specs_of(folder), codec)


def outer_step(codec: Codec, folder: Path) -> Callable[[], object]:
    terms = [exchange.Term((folder / f"delta{number}",), share) for number, share in enumerate(SHARES, 1)]
    parent, momentum = models(folder)[:2]
    outputs = {"weights_out": folder / "out", "momentum_out": folder / "out-momentum"}
    settings = MergeSettings(codec=codec, rule="whitened" if codec == "int2" else "mean")
    return partial(exchange.outer_step, parent, momentum, terms, specs_of(folder), settings, **outputs)


def with_numpy(task: Task, folder: Path) -> Callable[[], object]:
    native.kernel = None
    return task(folder)


def private_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


def child(task: Task, folder: Path, pipe: Connection) -> None:
    work = task(folder)
    pipe.send(private_bytes(os.getpid()))
    wall, cpu = time.perf_counter(), time.process_time()
    kept = work()
    pipe.send((time.perf_counter() - wall, time.process_time() - cpu))
    pipe.recv()  # the result stays in memory until the last sample is taken
    del kept


def once(task: Task, folder: Path) -> Result:
    os.sync()
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=child, args=(task, folder, theirs))
    process.start()
    theirs.close()
    assert process.pid is not None
    peak = before = ours.recv()
    while not ours.poll(0.01):
        peak = max(peak, private_bytes(process.pid))
    (wall_s, cpu_s), peak = ours.recv(), max(peak, private_bytes(process.pid))
    ours.send(None)
    process.join()
    for output in folder.glob("out*"):
        output.unlink()
    return Result(wall_s, cpu_s, peak - before)


def measure(tasks: dict[str, tuple[Task, Path]], repeats: int) -> list[Result]:
    """The tasks take turns, so that a change in the machine's load meets them all."""
    turns = [[once(*each) for each in tasks.values()] for _ in range(repeats)]
    results = []
    for title, samples in zip(tasks, zip(*turns, strict=True), strict=True):
        walls, cpus, sizes = zip(*samples, strict=True)
        results.append(Result(statistics.median(walls), statistics.median(cpus), max(sizes)))
        spread = f"({min(walls):.2f} to {max(walls):.2f})"
        print(
            f"{title:34}{results[-1].wall_s:6.2f} s {spread:17}{results[-1].cpu_s:6.2f} s of CPU"
            f"{max(sizes) / 1e6:8.1f} MB private",
            flush=True,
        )
    return results


def ratio(slow: Result, fast: Result) -> str:
    return f"{slow.wall_s / fast.wall_s:.1f} times as long, and {slow.cpu_s / fast.cpu_s:.1f} times the CPU"


def files(large: Path, repeats: int) -> None:
    titles = {
        load: "load, and read every value",
        describe: "hash",
        convert: "convert to Burnpack, with fsync",
    }
    measure({title: (task, large) for task, title in titles.items()}, repeats)


def merges(large: Path, small: Path, repeats: int) -> None:
    tasks = {
        "merge 4 candidates": (merge, large),
        "the same without the C kernel": (partial(with_numpy, merge), large),
        "the same in float64 torch": (merge_with_torch, large),
        "merge 4 of a tenth the size": (merge, small),
    }
    ours, fallback, baseline, tenth = measure(tasks, repeats)
    print(f"Torch takes {ratio(baseline, ours)}.")
    print(f"Numpy alone takes {ratio(fallback, ours)}.")
    print(f"Ten times the size takes {ratio(ours, tenth)}.")


def rounds(folder: Path, repeats: int) -> None:
    for codec in CODECS:
        for number in range(2, len(SHARES) + 1):
            encode(codec, number, folder)()
        tasks: dict[str, Task] = {
            f"{codec}: encode": partial(encode, codec, 1),
            f"{codec}: screen": partial(screen, codec),
            f"{codec}: outer step, 4 deltas": partial(outer_step, codec),
        }
        for title, task in tasks.items():
            measure(
                {title: (task, folder), "  without the C kernel": (partial(with_numpy, task), folder)},
                repeats,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabytes", type=int, default=1000, help="of one model; a multiple of 500")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="for the temporary files")
    parser.add_argument("--only", choices=("files", "merges", "rounds"))
    options = parser.parse_args()
    if options.megabytes <= 0 or options.megabytes % (10 * TENSOR_MEGABYTES) or options.repeats < 1:
        parser.error("--megabytes must be a multiple of 500, and --repeats 1 or more")
    print(f"{options.megabytes} MB, {len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}")
    if not native.kernel:
        print("The C kernel is not built, so every figure is numpy's. `make install` builds it.")
    with tempfile.TemporaryDirectory(prefix="p2pd-bench-", dir=options.folder) as name:
        large, small = Path(name, "large"), Path(name, "small")
        make_models(large, options.megabytes)
        make_models(small, options.megabytes // 10)
        if options.only in (None, "files"):
            files(large, options.repeats)
        if options.only in (None, "merges"):
            merges(large, small, options.repeats)
        if options.only in (None, "rounds"):
            print(f"A round's work, on {options.megabytes // 10} MB:")
            rounds(small, options.repeats)
    print(f"Load at the end: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
