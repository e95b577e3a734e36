"""Reading what processes cost, and printing it."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

MB = 1_000_000


@dataclass(frozen=True)
class Row:
    measure: str
    ours: str
    other: str = ""
    target: str = ""
    met: bool | None = None


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    wire_bytes: int = 0


def spread(samples: Iterable[float], unit: str, digits: int = 2) -> str:
    ordered = sorted(samples)
    text = f"{median(ordered):.{digits}f}{'' if unit == '%' else ' '}{unit}"
    return text + (f" ({ordered[0]:.{digits}f} to {ordered[-1]:.{digits}f})" if len(ordered) > 1 else "")


def wall_s(costs: Sequence[Cost]) -> float:
    return median(cost.wall_s for cost in costs)


def timing(costs: Sequence[Cost]) -> str:
    return f"{spread((c.wall_s for c in costs), 's')}, {median(c.cpu_s for c in costs):.1f} CPU s"


def print_table(rows: Sequence[tuple[Row, float]]) -> None:
    print("| Measure | p2pd | Compared with | Target | Met | Load |\n|---|---|---|---|---|---|")
    for row, load in rows:
        met = {True: "yes", False: "**no**", None: ""}[row.met]
        print(f"| {row.measure} | {row.ours} | {row.other} | {row.target} | {met} | {load:.1f} |")


def _stat(pid: int | str) -> list[str]:
    """The fields after the process's name."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def cpu_s(pids: Iterable[int]) -> float:
    return sum(int(ticks) for pid in pids for ticks in _stat(pid)[11:13]) / os.sysconf("SC_CLK_TCK")


def in_groups(leaders: Sequence[int]) -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it ended meanwhile
            if int(_stat(path.name)[2]) in leaders:
                found.append(int(path.name))
    return found


def private_bytes(pid: int) -> int:
    """Memory that no file backs. Mapped artifacts are the page cache's, which the kernel may drop."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return 1024 * sum(int(fields[name].split()[0]) for name in ("RssAnon", "VmSwap"))


def loopback_bytes() -> int:
    """All that the machine has sent to itself, TCP's headers included."""
    return int(Path("/proc/net/dev").read_text().partition(" lo:")[2].split()[0])


def disk_bytes(pids: Iterable[int]) -> int:
    """All that they have sent towards a disk, even if the file was removed before it got there."""
    texts = (Path(f"/proc/{pid}/io").read_text() for pid in pids)
    return sum(int(text.partition("\nwrite_bytes:")[2].split()[0]) for text in texts)


def folder_bytes(folder: Path) -> int:
    """A file with several names counts once."""
    sizes = {}
    for path in folder.rglob("*"):
        with suppress(OSError):  # it went meanwhile
            info = path.lstat()
            sizes[info.st_ino] = info.st_blocks * 512
    return sum(sizes.values())
