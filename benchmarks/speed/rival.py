"""A group of hivemind peers on loopback."""

import json
import os
import select
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.speed.figures import Cost, cpu_s, in_groups, loopback_bytes
from tests.harness import PATIENCE_S, environment

COMPRESSIONS = ("uncompressed", "8-bit")
_TRIES = 5


class Rival:
    def __init__(self, environment: Path, folder: Path) -> None:
        self._python = environment / "bin/python"
        self._log = folder / "hivemind.log"
        self._peers: list[subprocess.Popen[bytes]] = []

    def start(self, peers: int, size_bytes: int) -> None:
        first = self._answer(self._spawn(size_bytes, peers))
        for peer in [self._spawn(size_bytes, peers, first) for _ in range(peers - 1)]:
            self._answer(peer)

    def close(self) -> None:
        """Each peer leads a process group, which holds its helpers and its libp2p daemon."""
        while self._peers:
            peer = self._peers.pop()
            with suppress(ProcessLookupError):
                os.killpg(peer.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                peer.wait(5)
            with suppress(ProcessLookupError):
                os.killpg(peer.pid, signal.SIGKILL)
            peer.wait()

    def fetch(self) -> Cost:
        return self._timed("fetch", self._peers[-1:])

    def average(self, compression: str) -> Cost:
        return self._timed(compression, self._peers)

    def _timed(self, command: str, peers: list[subprocess.Popen[bytes]]) -> Cost:
        """An attempt that finds no donor, or only part of the group, is not held against it."""
        for _ in range(_TRIES):
            pids = in_groups([peer.pid for peer in self._peers])
            cpu_before_s, bytes_before = cpu_s(pids), loopback_bytes()
            for peer in peers:
                peer.stdin.write(f"{command}\n".encode())
            starts, ends, whole = zip(*map(self._answer, peers), strict=True)
            if all(whole):
                return Cost(
                    max(ends) - min(starts), cpu_s(pids) - cpu_before_s, loopback_bytes() - bytes_before
                )
        raise AssertionError(f"hivemind failed to {command}:\n{self._log.read_text()[-3000:]}")

    def _spawn(self, *arguments: object) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as log:
            self._peers.append(
                subprocess.Popen(
                    [self._python, "-P", Path(__file__).with_name("rival_peer.py"), *map(str, arguments)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    bufsize=0,
                    env=environment(),
                    process_group=0,
                )
            )
        return self._peers[-1]

    def _answer(self, peer: subprocess.Popen[bytes]) -> Any:
        ready, _, _ = select.select([peer.stdout], [], [], PATIENCE_S)
        line = peer.stdout.readline() if ready else b""
        assert line, f"hivemind did not answer:\n{self._log.read_text()[-3000:]}"
        return json.loads(line)
