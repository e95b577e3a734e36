"""From a home to training: make the genesis if that is ours to do, then start one rank per device."""

import logging
import os
import select
import shutil
import signal
import subprocess
import sys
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
from p2pd.learner.gpus.choice import Choice, choose_devices
from p2pd.learner.link import DaemonLink
from p2pd.learner.mapping import spilling_to

_VERDICT_S = 5.0
_CHOICE_FILE = "devices.json"

log = logging.getLogger("p2pd")


def run_learner(home: Home) -> None:
    if home.runs_folder.exists():
        _found_queued_run(home)
    node = home.settings()
    choice = choose_devices(node.devices) if node.data else None
    for warning in choice.warnings if choice else ():
        log.warning("%s", warning)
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
            if choice:  # before the model, which may take an hour to download
                stack.enter_context(preparing(home, node, description.run_settings.train.sequence_length))
            if description.genesis is None:
                with importing():
                    from p2pd.learner.builtin.data_check import check_before_founding
                    from p2pd.learner.builtin.genesis import make_genesis

                check_before_founding(node, description.run_settings)
                device = (choice or choose_devices(node.devices)).devices[0]
                with spilling_to(scratch):
                    make_genesis(
                        link, description.run_settings, node, scratch / "base", device, description.protocol
                    )
                torch.cuda.empty_cache()  # ranks are other processes, and need the room
        if choice and len(choice.names) == 1:
            _train(home, choice, 0)
        elif choice:
            (scratch / _CHOICE_FILE).write_text(choice.model_dump_json())
            _supervise_ranks(home, len(choice.names), scratch / "rendezvous")


def _found_queued_run(home: Home) -> None:
    """Before this node's data and devices are tried, since the others can train without it."""
    with DaemonLink(home) as link:
        description = link.describe(builtin=True)
        sources, settings = description.sources, description.run_settings
        if sources is None or settings.model is None:
            return
        with importing():
            from p2pd.learner.builtin.genesis import make_genesis, make_genesis_on
            from p2pd.learner.builtin.held_base import held_base

        earlier = held_base(home, settings, sources)
        node, device = home.settings().replace(**sources.model_dump()), torch.device("cpu")
        if settings.model.quantization != "none" and not earlier:
            device = choose_devices(node.devices).devices[0]
        scratch = home.learner_folder / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        with spilling_to(scratch):
            if earlier:
                make_genesis_on(link, settings, earlier, scratch / "base")
            else:
                make_genesis(link, settings, node, scratch / "base", device, description.protocol)
        torch.cuda.empty_cache()


def run_rank(home: Home, rank: int, rendezvous: Path) -> None:
    node = home.settings()
    choice = Choice.model_validate_json(rendezvous.with_name(_CHOICE_FILE).read_bytes())
    devices = choice.devices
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
    _train(home, choice, rank)
    dist.barrier()


def _train(home: Home, choice: Choice, rank: int) -> None:
    with importing():
        from p2pd.learner.builtin.training import train

    device = choice.devices[rank]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    train(home, device, choice.warnings)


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
