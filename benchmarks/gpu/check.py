"""`make gpu-check`: try the learner on this machine's GPUs, offline, and write one report.

Without a GPU it runs small on the CPU. It exits with 1 if a part fails.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.harness import ROOT

LIMIT_S = 570
FAST_PATHS = ["whole-steps", "muon-stacks", "late-reading", "overlap"]
SWARMS = [f"swarm-{name}" for name in ("dense", "nf4", "awq", "muon")]
TITLES = {
    "machine": "The machine",
    "whole-steps": "Fast paths: relative difference from the plain ones",
    "muon-stacks": "Muon in stacks, against one matrix at a time",
    "late-reading": "Reading the loss a step late",
    "overlap": "A cut and an adopt that overlap with training",
    "awq-kernel": "The compiled AWQ kernel",
    "stepping-down": "Running out of memory",
    "stock": "Speed and memory: stock transformers, PEFT and bitsandbytes",
    "ours": "Speed and memory: p2pd",
    **{name: f"Two daemons, a kill and an export: {name.removeprefix('swarm-')}" for name in SWARMS},
}
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
}
_CORES_A_SWARM = 2


class Check:
    """Owns the parts' processes and results, and the time that is left."""

    def __init__(self, folder, wanted, limit_s):
        self.folder, self.wanted, self.results, self.devices = folder, wanted, {}, ["cpu"]
        self._limit_s, self._deadline = limit_s, time.monotonic() + limit_s
        self._running = set()

    def run(self, names, share):
        """In one process, so that a crash or a hang ends only these. They get at most `share` of the time."""
        if not (names := [name for name in names if name in self.wanted]):
            return
        limit_s = max(0.0, min(share * self._limit_s, self._deadline - time.monotonic()))
        command = [sys.executable, "-m", "benchmarks.gpu.part", ",".join(names), self.folder, *self.devices]
        with (log := self.folder / f"{names[0]}.log").open("wb") as output:
            process = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | _OFFLINE, stdout=output, stderr=output
            )
        self._running.add(process)
        try:
            ending = f"Its process ended with code {process.wait(limit_s)}."
        except subprocess.TimeoutExpired:
            ending = f"It was stopped after {limit_s:.0f} s. On a slow or busy machine, raise `--limit`."
            _end(process)
        for name in names:
            file = self.folder / f"{name}.result"
            failure = {"error": f"{ending}\n{log.read_text(errors='replace')[-3000:]}"}
            self.results[name] = json.loads(file.read_text()) if file.exists() else failure
            print(f"{_verdict(self.results[name]):<7} {TITLES[name]}", flush=True)

    def run_all(self):
        self.run(["machine"], 0.2)
        if (file := self.folder / "devices.json").exists():
            self.devices = json.loads(file.read_text())
        on_gpu = self.devices != ["cpu"]
        self.run(FAST_PATHS, 0.2)
        self.run(["awq-kernel"], 0.2)
        if on_gpu:  # a CPU's memory is not refused, but killed for
            self.run(["stepping-down"], 0.1)
        self.run(["stock"], 0.2)
        self.run(["ours"], 0.2)
        at_once = max(1, len(os.sched_getaffinity(0)) // _CORES_A_SWARM)
        with ThreadPoolExecutor(at_once) as threads:
            try:
                list(threads.map(lambda name: self.run([name], 0.4), SWARMS))
            finally:
                self.close()

    def close(self):
        self._deadline = 0.0
        for process in list(self._running):
            _end(process)


def _end(process):
    """With the daemons that it has started."""
    if process.poll() is None:
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            try:
                each.send_signal(signal.SIGKILL)
            except psutil.NoSuchProcess:
                continue
        process.wait()


def _verdict(result):
    return "FAILED" if "error" in result else "passed"


def report(check, took_s):
    failed = sum("error" in result for result in check.results.values())
    lines = [
        "# p2pd's GPU check",
        "",
        f"{len(check.results) - failed} parts passed and {failed} failed, in {took_s:.0f} s.",
    ]
    if check.devices == ["cpu"]:
        lines += ["", "**No GPU was used.** All ran small on the CPU, so this says nothing about a GPU."]
    for name, title in TITLES.items():
        if (result := check.results.get(name)) is None:
            continue
        lines += ["", f"## {title}: {_verdict(result)}", ""]
        if "error" in result:
            lines += ["```", result["error"].strip(), "```"]
        else:
            lines += [
                "| | |",
                "|---|---|",
                *(f"| {what} | {value} |" for what, value in result["figures"].items()),
            ]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TITLES, metavar="PART", help=", ".join(TITLES))
    parser.add_argument(
        "--report", type=Path, default=Path("build/gpu-check.md"), help="default: %(default)s"
    )
    parser.add_argument(
        "--limit", type=float, default=LIMIT_S, metavar="SECONDS", help="for all parts together"
    )
    arguments = parser.parse_args()
    try:
        arguments.report.parent.mkdir(parents=True, exist_ok=True)
        arguments.report.write_text("")
    except OSError as error:
        parser.error(f"cannot write {arguments.report}: {error.strerror}")
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        check = Check(Path(folder), {"machine", *(arguments.only or TITLES)}, arguments.limit)
        try:
            check.run_all()
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return 130
        finally:
            check.close()
            arguments.report.write_text(report(check, time.monotonic() - began))
    print(f"The report is in {arguments.report}.")
    return int(any("error" in result for result in check.results.values()))


if __name__ == "__main__":
    sys.exit(main())
