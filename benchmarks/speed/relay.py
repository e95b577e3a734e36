"""A TCP relay on loopback that counts bytes and delays them. Many kernels in containers lack netem."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

_STEP_BYTES = 1 << 20


def _in_thread(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Relay:
    def __init__(self, target_port: int, delay_s: float) -> None:
        """`delay_s` is added each way."""
        self._target_port = target_port
        self._delay_s = delay_s
        self._counts: list[list[int]] = []  # one for each thread that writes
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        _in_thread(self._accept)

    @property
    def carried_bytes(self) -> int:
        return sum(count for (count,) in self._counts)

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(("127.0.0.1", self._target_port))
                except OSError:
                    near.close()
                    continue
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    line: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
                    _in_thread(self._take, source, line)
                    _in_thread(self._give, sink, line)

    def _take(self, source: socket.socket, line: SimpleQueue[tuple[float, bytes]]) -> None:
        with suppress(OSError):
            while data := source.recv(_STEP_BYTES):
                line.put((time.monotonic() + self._delay_s, data))
        line.put((0, b""))

    def _give(self, sink: socket.socket, line: SimpleQueue[tuple[float, bytes]]) -> None:
        self._counts.append(count := [0])
        with suppress(OSError):
            while (entry := line.get())[1]:
                if (wait_s := entry[0] - time.monotonic()) > 0:
                    time.sleep(wait_s)
                sink.sendall(entry[1])
                count[0] += len(entry[1])
            sink.shutdown(socket.SHUT_RDWR)
