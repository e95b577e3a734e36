"""Naming why a GPU cannot be used. The broken machines are folders and records."""

import json
import math
import os
from dataclasses import replace

import pytest
import structlog
import torch

from p2pd.cli.doctor import peer_genesis
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.home import Home
from p2pd.learner.gpus import choice
from p2pd.learner.gpus.diagnosis import diagnose
from p2pd.learner.gpus.findings import Card, CudaFindings, run_probe
from p2pd.learner.gpus.machine import GpuHost, survey
from p2pd.store.store import Store
from tests.harness import program
from tests.texts import write_text

SOUND = GpuHost(has_card=True, driver="580.65.06", capabilities=((8, 6),), has_device_files=True)
CARD = Card(index=0, name="RTX 3090", capability=(8, 6), total_bytes=24 << 30, free_bytes=23 << 30)
WORKS = CudaFindings(torch="2.13.0", cuda="13.0", count=1, cards=(CARD,))
FAILS = CudaFindings(torch="2.13.0", cuda="13.0", error="CUDA unknown error")
V100 = CARD.replace(capability=(7, 0), error="CUDA error: no kernel image is available for execution")
OLD_DRIVER = replace(SOUND, driver="535.104.05")
NO_DRIVER = GpuHost(has_card=True)


@pytest.mark.parametrize(
    ("machine", "found", "reason", "command"),
    [
        (OLD_DRIVER, FAILS, "driver_too_old", "install torch==2.13.0+cu126 --index-url"),
        (replace(SOUND, driver="440.33"), FAILS, "driver_too_old", "ubuntu-drivers install"),
        (SOUND, WORKS.replace(cards=(V100,)), "gpu_unsupported", "+cu126"),
        (replace(SOUND, forbidden=("/dev/nvidia0", "video")), FAILS, "gpu_permission", "usermod -aG video"),
        (SOUND, CudaFindings(torch="2.13.0+cpu"), "torch_without_cuda", "pip install torch==2.13.0`"),
        (NO_DRIVER, FAILS, "no_driver", "modprobe nvidia"),
        (replace(SOUND, smi_error="Driver/library version mismatch"), FAILS, "driver_mismatch", "reboot"),
        (replace(SOUND, has_device_files=False), FAILS, "no_device_files", "nvidia-modprobe"),
        (replace(SOUND, has_device_files=False, in_container=True), FAILS, "no_device_files", "--gpus all"),
        (
            SOUND,
            FAILS.replace(error="Error 802: system not yet initialized"),
            "gpu_not_ready",
            "fabricmanager",
        ),
        (SOUND, FAILS, "gpu_not_ready", "dmesg"),
        (GpuHost(), FAILS, "gpu_not_ready", "dmesg"),
        (SOUND, WORKS.replace(cards=(CARD.replace(error="device busy"),)), "gpu_failed", "nvidia-smi"),
    ],
)
def test_each_fault_is_named_with_its_command(machine, found, reason, command):
    fault = diagnose(machine, found)
    assert fault.reason == reason
    assert command in fault.remedy


def test_a_machine_is_read_from_its_files_and_nvidia_smi(tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    monkeypatch.setenv("PATH", str(tmp_path))
    assert survey(tmp_path) == GpuHost()
    write("sys/bus/pci/devices/0/vendor", "0x10de\n")
    write("sys/bus/pci/devices/0/class", "0x030200\n")
    write("proc/uptime", "41.5 80.1\n")
    assert survey(tmp_path) == GpuHost(has_card=True, is_booting=True)
    write(
        "proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19"
    )
    write("dev/nvidia0", "")
    program(tmp_path / "nvidia-smi", "echo '535.104.05, 8.6'; echo '535.104.05, 7.0'")
    found = survey(tmp_path)
    assert (found.driver_series, found.capabilities, found.forbidden) == (535, ((8, 6), (7, 0)), None)
    program(tmp_path / "nvidia-smi", "echo 'Failed to initialize NVML: Insufficient Permissions'; exit 4")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may open anything
    found = survey(tmp_path)
    assert found.forbidden == (str(tmp_path / "dev/nvidia0"), (tmp_path / "dev/nvidia0").group())
    assert "Insufficient Permissions" in found.smi_error


@pytest.fixture
def choose_on(monkeypatch):
    def choose(machine, found, names=(), counted=0):
        monkeypatch.setattr(choice, "survey", lambda: machine)
        monkeypatch.setattr(choice, "run_probe", lambda *_: found)
        monkeypatch.setattr(torch.version, "cuda", found.cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: found.count or counted)
        return choice.choose_devices(names)

    return choose


def test_devices(choose_on):
    two = WORKS.replace(count=2)
    assert choose_on(SOUND, two).names == ("cuda:0", "cuda:1")
    assert choose_on(OLD_DRIVER, FAILS, ["cpu"] * 3) == choice.Choice(names=("cpu",) * 3)
    assert choose_on(GpuHost(), FAILS) == choice.Choice(names=("cpu",))
    for names, message in (
        (["cuda:0", "cuda:1", "cuda:2"], "no cuda:2: .* sees 2 GPUs"),
        (["cuda", "cuda:0"], "twice"),
        (["cpu", "cuda:0"], "mix"),
    ):
        with pytest.raises(UsageError, match=message):
            choose_on(SOUND, two, names)


def test_a_broken_gpu_is_waited_for_refused_or_warned_of(choose_on):
    for machine, names in ((NO_DRIVER, ["cuda"]), (replace(NO_DRIVER, is_booting=True), [])):
        with pytest.raises(P2pdError, match="waits for its GPU") as raised:
            choose_on(machine, FAILS, names)
        assert raised.value.exit_code == 1  # so the daemon tries again
    with pytest.raises(UsageError, match=r"needs driver 580 or newer, and this machine has 535\.104\.05"):
        choose_on(OLD_DRIVER, FAILS, counted=1)
    with pytest.raises(P2pdError, match="waits for its GPU"):  # only PyTorch knows of this one
        choose_on(GpuHost(), FAILS, counted=1)
    chosen = choose_on(NO_DRIVER, FAILS)
    assert chosen.names == ("cpu",)
    assert chosen.warnings[0].startswith("The learner trains on the CPU, and not on a GPU. This machine has")


@pytest.mark.slow
def test_the_probe_reports_what_pytorch_sees():
    found = run_probe([], CudaFindings(torch="unknown"))
    assert (found.torch, found.count) == (torch.__version__, torch.cuda.device_count())
    assert [card.error for card in found.cards] == [None] * found.count


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a PyTorch without CUDA")
def test_doctor_and_status_say_that_the_gpu_is_idle_and_a_joiner_is_told_what_fits(cluster, monkeypatch):
    program(cluster.folder / "nvidia-smi", "echo '550.54.15, 8.9'")
    monkeypatch.setenv("PATH", f"{cluster.folder}:{os.environ['PATH']}")
    run = {"model": {"source": "tiny"}, "train": {"sequence_length": 32}}
    node = cluster.found("--data", write_text(cluster.folder / "a.txt"), **run)

    def checks(node, name):
        report = json.loads(node.cli("doctor", "--json", check=False).stdout)
        return [check for check in report["checks"] if check["name"] == name]

    (check,) = checks(node, "devices")
    assert (check["outcome"], check["reason"]) == ("fail", "torch_without_cuda")
    assert "+cu126" in check["remedy"]
    status = node.start().wait(lambda status: status["warnings"], "a warning")
    assert status["warnings"][0].startswith("The learner trains on the CPU, and not on a GPU.")
    (device,) = status["learner"]["devices"]
    assert (device["device"], device["rows_per_pass"], device["precision"]) == ("cpu", 4, "fp32")
    assert 1e8 < device["peak_bytes"] < device["memory_bytes"]
    assert "4 row(s) a pass, fp32" in node.cli("status").stdout

    joiner = cluster.join("--data", cluster.folder / "a.txt", "--devices", "cpu")
    joiner.configure(memory_limit="1MB")
    (check,) = checks(joiner, "memory")  # before its daemon has ever run
    assert (check["outcome"], check["reason"]) == ("fail", "out_of_memory")
    assert "of the 1.0 MB that is free, with 1 row a pass, fp32, checkpointing" in check["message"]
    assert not list((joiner.home / "store/artifacts").glob("*"))


@pytest.mark.slow
def test_doctor_does_without_a_genesis_that_it_cannot_get(cluster, monkeypatch):
    monkeypatch.setattr(structlog, "configure", lambda **_: None)  # this process has other tests to run
    monkeypatch.setattr(peer_genesis, "_PATIENCE_S", math.inf)  # so it must see that none will come
    owner = cluster.found().start()
    joiner = cluster.join()

    def ask(node):
        home = Home(node.home)
        with Store(home) as store:
            return peer_genesis.ask_for_genesis(home, home.settings(), store), store.ledger.manifest()

    genesis, manifest = ask(joiner)
    assert (genesis, manifest.settings.name) == (None, "test")
    with monkeypatch.context() as patch:
        patch.delattr(peer_genesis, "Network")  # beside its daemon, a node must dial nobody
        assert ask(owner)[0] is None
    owner.stop()
    assert ask(joiner)[0] is None
