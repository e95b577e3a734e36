"""From what the machine and PyTorch say, to why a GPU cannot be used and the command that mends it."""

import getpass
import os
import shlex
import sys
from dataclasses import dataclass, replace

from p2pd.learner.gpus.builds import OLDEST_DRIVER, build_for
from p2pd.learner.gpus.findings import CudaFindings
from p2pd.learner.gpus.machine import GpuHost

_INSTALL_DRIVER = "`sudo ubuntu-drivers install` on Ubuntu"
_NO_KERNELS = ("no kernel image", "arch_mismatch", "not_supported", "not compatible")


@dataclass(frozen=True)
class Fault:
    reason: str
    message: str
    remedy: str
    may_pass: bool = False  # by itself, as while the machine boots


def diagnose(machine: GpuHost, found: CudaFindings) -> Fault | None:
    """None if every card that was tried works, or if the machine has none."""
    if found.count and not found.error:
        return _of_a_card(machine, found)
    if not machine.has_card:  # PyTorch may have counted one all the same: AMD's, or one in a sandbox
        return _not_starting(found) if found.error else None
    if found.cuda is None:
        message = f"This machine has an NVIDIA GPU, but PyTorch {found.torch} was built without CUDA."
        return Fault("torch_without_cuda", message, _another_build(machine))
    if machine.driver is None:
        message = "This machine has an NVIDIA GPU, but no driver is loaded for it."
        remedy = f"Load it with `sudo modprobe nvidia`, or install it, as with {_INSTALL_DRIVER}."
        return Fault("no_driver", message, remedy, may_pass=True)
    if machine.forbidden:
        file, group = machine.forbidden
        user = _user()
        remedy = f"Run `sudo usermod -aG {group} {user}`, and log in again or restart the service."
        if group == "root":
            remedy = f"Run `sudo chmod a+rw {file}`."
        return Fault("gpu_permission", f"The user {user} may not open {file}.", remedy)
    needed = OLDEST_DRIVER.get(int(found.cuda.partition(".")[0]), 0)
    if (machine.driver_series or 0) < needed:
        message = (
            f"PyTorch {found.torch} was built for CUDA {found.cuda}, which needs driver {needed} or newer,"
            f" and this machine has {machine.driver}."
        )
        return Fault("driver_too_old", message, _another_build(machine))
    return _of_starting(machine, found)


def _of_starting(machine: GpuHost, found: CudaFindings) -> Fault:
    said = f"{machine.smi_error} {found.error}".lower()
    if "mismatch" in said or "error 803" in said:
        message = f"The driver was updated, and the kernel still runs {machine.driver}."
        return Fault("driver_mismatch", message, "Run `sudo reboot`.")
    if not machine.has_device_files:
        remedy = "Run `sudo nvidia-smi && sudo nvidia-modprobe -u -c0`."
        if machine.in_container:
            remedy = "Start the container with `docker run --gpus all`."
        message = "The NVIDIA driver is loaded, but there is no /dev/nvidia0."
        return Fault("no_device_files", message, remedy, may_pass=not machine.in_container)
    if "error 802" in said:
        message = "The GPUs wait for NVIDIA's fabric manager."
        return Fault(
            "gpu_not_ready", message, "Run `sudo systemctl start nvidia-fabricmanager`.", may_pass=True
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and "no cuda gpus" in said:
        message = f"CUDA_VISIBLE_DEVICES is `{visible}`, which hides every GPU."
        return Fault("gpu_hidden", message, "Run `unset CUDA_VISIBLE_DEVICES`, and start the daemon again.")
    return _not_starting(found)


def _not_starting(found: CudaFindings) -> Fault:
    message = f"CUDA does not start: {found.error or 'it finds no GPU'}."
    return Fault("gpu_not_ready", message, "See what `nvidia-smi` and `sudo dmesg` say.", may_pass=True)


def _of_a_card(machine: GpuHost, found: CudaFindings) -> Fault | None:
    if (card := next((each for each in found.cards if each.error), None)) is None:
        return None
    name = f"cuda:{card.index} ({card.name})"
    if any(sign in str(card.error).lower() for sign in _NO_KERNELS):
        major, minor = card.capability
        message = f"PyTorch {found.torch} has no kernels for {name}, of compute capability {major}.{minor}."
        cards = tuple(each.capability for each in found.cards)
        return Fault("gpu_unsupported", message, _another_build(replace(machine, capabilities=cards)))
    remedy = (
        "See with `nvidia-smi` whether another process holds it, or leave it out of `devices` in node.toml."
    )
    return Fault("gpu_failed", f"A kernel fails on {name}: {card.error}.", remedy, may_pass=True)


def _another_build(machine: GpuHost) -> str:
    if build := build_for(machine):
        # pip would take a build of the same version that is there already for the one that was asked.
        pip = shlex.join([sys.executable, "-m", "pip"])
        return f"Run `{pip} uninstall -y torch && {pip} install {shlex.join(build.pip_arguments)}`."
    if build_for(replace(machine, driver=None)):
        return f"Install a newer driver, as with {_INSTALL_DRIVER}, and reboot."
    return "No PyTorch that p2pd works with supports these cards. Name others as `devices` in node.toml."


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())
