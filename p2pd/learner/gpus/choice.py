"""From `devices` in node.toml to the devices that a learner takes, or to why it must wait or stop."""

from collections.abc import Sequence

import torch

from p2pd.core.canonical import Record
from p2pd.core.errors import P2pdError, UsageError
from p2pd.learner.gpus.diagnosis import Fault, diagnose
from p2pd.learner.gpus.findings import Card, CudaFindings, run_probe
from p2pd.learner.gpus.machine import survey

USE_THE_CPU = 'To train on the CPU, set devices = ["cpu"] in node.toml.'


class Choice(Record):
    """One device for each rank."""

    names: tuple[str, ...]
    cards: tuple[Card, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def devices(self) -> list[torch.device]:
        return [torch.device(name) for name in self.names]


class GpuUnusable(P2pdError):
    """This machine has a GPU, and PyTorch cannot compute on it."""

    def __init__(self, fault: Fault, *, is_booting: bool) -> None:
        super().__init__(fault.reason, fault.message, fault.remedy)
        self.may_pass, self.is_booting = fault.may_pass, is_booting


def working_devices(names: Sequence[str]) -> Choice:
    """With no names: every GPU, else the CPU. A kernel has run on each GPU. Raises `GpuUnusable`."""
    if names and all(name == "cpu" for name in names):
        return Choice(names=tuple(names))
    indexes = _indexes(names)
    machine, found = survey(), CudaFindings(torch=str(torch.__version__), cuda=torch.version.cuda)
    if torch.cuda.device_count() or (machine.has_card and found.cuda):
        found = run_probe(indexes, found)
    if fault := diagnose(machine, found):
        raise GpuUnusable(fault, is_booting=machine.is_booting)
    if absent := [index for index in indexes if index >= found.count]:
        seen = "1 GPU" if found.count == 1 else f"{found.count or 'no'} GPUs"
        raise _bad_devices(f"There is no cuda:{absent[0]}: PyTorch {found.torch} sees {seen} here.")
    chosen = tuple(f"cuda:{index}" for index in indexes or range(found.count))
    return Choice(names=chosen or ("cpu",), cards=found.cards)


def choose_devices(names: Sequence[str]) -> Choice:
    """As the learner does. The daemon starts it again after a `P2pdError`, and stops after a `UsageError`."""
    try:
        return working_devices(names)
    except GpuUnusable as fault:
        wants_a_gpu = bool(names or torch.cuda.device_count())
        if fault.may_pass and (wants_a_gpu or fault.is_booting):
            message = f"The learner waits for its GPU. {fault.message}"
            raise P2pdError(fault.reason, message, f"{fault.remedy} {USE_THE_CPU}") from None
        if wants_a_gpu:
            raise UsageError(fault.reason, fault.message, f"{fault.remedy} {USE_THE_CPU}") from None
        return Choice(names=("cpu",), warnings=(f"The learner trains on the CPU, and not on a GPU. {fault}",))


def _indexes(names: Sequence[str]) -> list[int]:
    if "cpu" in names:
        raise _bad_devices(f"The devices {', '.join(names)} mix the CPU with GPUs.")
    indexes = [int(name.partition(":")[2] or 0) for name in names]
    if len(set(indexes)) < len(indexes):
        raise _bad_devices(f"The devices {', '.join(names)} name one GPU twice.")
    return indexes


def _bad_devices(message: str) -> UsageError:
    remedy = "Change `devices` in node.toml, or remove it to use every GPU, or else the CPU."
    return UsageError("bad_devices", message, remedy)
