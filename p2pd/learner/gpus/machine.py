"""What a machine says of its NVIDIA cards and driver. The installer runs it too, so it needs no package."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_NVIDIA = "0x10de"
_SMI_TIMEOUT_S = 30
_BOOTING_S = 600

Capability = tuple[int, int]


@dataclass(frozen=True)
class GpuHost:
    has_card: bool = False  # on its PCI bus, or known to the driver
    driver: str | None = None  # the version that is loaded
    capabilities: tuple[Capability, ...] = ()  # of the cards that `nvidia-smi` lists
    smi_error: str | None = None
    has_device_files: bool = False
    forbidden: tuple[str, str] | None = None  # a device file that this user may not open, and its group
    in_container: bool = False
    is_booting: bool = False

    @property
    def driver_series(self) -> int | None:
        return int(self.driver.partition(".")[0]) if self.driver else None


def survey(root: Path = Path("/")) -> GpuHost:
    listed, smi_error = _ask_smi()
    cards = re.findall(r"^(\d+\.[\d.]+), *(?:(\d+)\.(\d+))?", listed, re.MULTILINE)
    loaded = re.search(r"\b\d{3}\.\d+(\.\d+)?", _read(root / "proc/driver/nvidia/version"))
    driver = loaded[0] if loaded else cards[0][0] if cards else None
    files = sorted(root.glob("dev/nvidia[0-9]*"))
    shared = [file for name in ("nvidiactl", "nvidia-uvm") if (file := root / "dev" / name).exists()]
    closed = [file for file in files + shared if not os.access(file, os.R_OK | os.W_OK)]
    return GpuHost(
        has_card=bool(driver) or any(map(_is_nvidia_card, root.glob("sys/bus/pci/devices/*"))),
        driver=driver,
        capabilities=tuple((int(major), int(minor)) for _, major, minor in cards if major),
        smi_error=smi_error,
        has_device_files=bool(files or cards),  # under WSL there are none, and all is well
        forbidden=(str(closed[0]), _group_of(closed[0])) if closed else None,
        in_container=(root / ".dockerenv").exists() or (root / "run/.containerenv").exists(),
        is_booting=float(_read(root / "proc/uptime").partition(" ")[0] or "inf") < _BOOTING_S,
    )


def _ask_smi() -> tuple[str, str | None]:
    """A line for each card, or its complaint."""
    command = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SMI_TIMEOUT_S, check=False)
    except subprocess.TimeoutExpired:
        return "", f"nvidia-smi gave no answer in {_SMI_TIMEOUT_S} s"
    except OSError:
        return "", None
    if done.returncode:
        return "", (done.stdout + done.stderr).strip().partition("\n")[0].rstrip(".")
    return done.stdout, None


def _is_nvidia_card(device: Path) -> bool:
    return _read(device / "vendor").strip() == _NVIDIA and _read(device / "class").startswith("0x03")


def _group_of(file: Path) -> str:
    with suppress(KeyError):
        return file.group()
    return str(file.stat().st_gid)


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
