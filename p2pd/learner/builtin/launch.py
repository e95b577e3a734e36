"""From a home to training: make the genesis if that is ours to do, then start one rank per device."""

import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from p2pd.control.wire import read_result
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.home import Home
from p2pd.core.startup import importing
from p2pd.learner.builtin.process import LOST_RANK
from p2pd.learner.builtin.spools import preparing
from p2pd.learner.link import DaemonLink

_VERDICT_S = 5.0


def run_learner(home: Home) -> None:
    node = home.settings()
    devices = choose_devices(node.devices) if node.data else []
    scratch = home.learner_folder / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    if node.threads:
        torch.set_num_threads(node.threads)
    with ExitStack() as stack:
        with DaemonLink(home) as link:
            description = link.describe(builtin=True)
            if description.run_settings.model is None:
                raise UsageError(
                    "no_model",
                    "This run has no [model] table, so the built-in learner has nothing to train.",
                    "Remove `data` from node.toml, and attach your own script.",
                )
            if devices:  # before the model, which may take an hour to download
                stack.enter_context(preparing(home, node, description.run_settings.train.sequence_length))
            if description.genesis is None:
                with importing():
                    from p2pd.learner.builtin.data_check import check_before_founding
                    from p2pd.learner.builtin.genesis import make_genesis

                check_before_founding(node, description.run_settings)
                device = (devices or choose_devices(node.devices))[0]
                make_genesis(
                    link, description.run_settings, node, scratch / "base", device, description.protocol
                )
        if len(devices) == 1:
            _train(home, devices[0])
        elif devices:
            _supervise_ranks(home, len(devices), scratch / "rendezvous")


def run_rank(home: Home, rank: int, rendezvous: Path) -> None:
    node = home.settings()
    devices = choose_devices(node.devices)
    torch.set_num_threads(node.threads or max(1, torch.get_num_threads() // len(devices)))
    # The ranks share a machine. They meet through a file, and listen on no outward interface.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    on_gpu = devices[rank].type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        init_method=rendezvous.as_uri(),
        rank=rank,
        world_size=len(devices),
        timeout=timedelta(seconds=max(node.step_timeout, 600)),
        device_id=devices[rank] if on_gpu else None,
    )
    _train(home, devices[rank])
    dist.barrier()


def _train(home: Home, device: torch.device) -> None:
    with importing():
        from p2pd.learner.builtin.training import train

    if device.type == "cuda":
        torch.cuda.set_device(device)
    train(home, device)


def choose_devices(names: Sequence[str]) -> list[torch.device]:
    """One device per rank. With no names: every GPU, else the CPU."""
    gpus = torch.cuda.device_count()
    if not names:
        return [torch.device("cuda", index) for index in range(gpus)] or [torch.device("cpu")]
    if all(name == "cpu" for name in names):
        return [torch.device("cpu")] * len(names)
    if "cpu" in names:
        raise _bad_devices(f"The devices {', '.join(names)} mix the CPU with GPUs.")
    indexes = [int(name.partition(":")[2] or 0) for name in names]
    if absent := [index for index in indexes if index >= gpus]:
        seen = "1 GPU" if gpus == 1 else f"{gpus or 'no'} GPUs"
        raise _bad_devices(f"There is no cuda:{absent[0]}: PyTorch {torch.__version__} sees {seen} here.")
    if len(set(indexes)) < len(indexes):
        raise _bad_devices(f"The devices {', '.join(names)} name one GPU twice.")
    return [torch.device("cuda", index) for index in indexes]


def _bad_devices(message: str) -> UsageError:
    return UsageError(
        "bad_devices",
        message,
        "Change `devices` in node.toml, or remove it to use every GPU, or else the CPU.",
    )


def _supervise_ranks(home: Home, count: int, rendezvous: Path) -> None:
    """The first rank that fails ends them all, and the daemon then starts the group again from the tip.

    torch's launcher is no use here: it puts ranks in sessions of their own, where they would outlive us.
    """
    learner = [sys.executable, "-P", "-m", "p2pd.learner"]
    with ExitStack() as stack:
        running = {}
        for rank in range(count):
            command = [*learner, f"--home={home.path}", f"--rendezvous={rendezvous}", "--rank", str(rank)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdout is not None
            running[process.stdout] = rank, process
        lost = None
        while running:
            # A rank that has lost another knows no cause, so that one has a moment to give it.
            ended = select.select(list(running), [], [], _VERDICT_S if lost else None)[0]
            if not ended:
                break
            for output in ended:
                rank, process = running.pop(output)
                if error := _failure_of(process, f"Rank {rank} of {count}"):
                    if error.reason != LOST_RANK:
                        raise error
                    lost = error
        if lost:
            raise lost


def _failure_of(process: subprocess.Popen[bytes], name: str) -> P2pdError | None:
    assert process.stdout is not None
    try:
        if line := process.stdout.readline():
            read_result(line)
    except P2pdError as error:
        return error
    if not (code := process.wait()):
        return None
    how = f"was killed by signal {-code}" if code < 0 else f"failed with exit code {code}"
    hint = " If the kernel ran out of memory, lower `batch_size`." if code == -signal.SIGKILL else ""
    return P2pdError("rank_died", f"{name} {how}.", f"All ranks start again from the tip.{hint}")
