"""A blocking client for the control socket, used by the command line and by learners."""

import json
import os
import select
import shlex
import socket
import time
from contextlib import suppress
from typing import Self, TypeVar

from p2pd.control import messages, wire
from p2pd.control.net_messages import Connect
from p2pd.control.socket_place import is_planted
from p2pd.core.canonical import Record
from p2pd.core.errors import DaemonDownError, P2pdError, UsageError
from p2pd.core.events import Event
from p2pd.core.home import SERVICE_HOME, Home
from p2pd.core.lease import refuse_if_elsewhere
from p2pd.core.lock import is_changing_runs

ResultT = TypeVar("ResultT", bound=Record)

_DIAL_S = 120.0
_CHANGE_S = 120.0
_POLL_S = 0.05
_REPEATABLE = (messages.GetStatus, messages.GetPeers, messages.GetHeads, messages.GetEvents)


class Client:
    """Raises `DaemonDownError` while the daemon is gone. After any error, the next call dials anew."""

    def __init__(self, home: Home | str | os.PathLike[str] | None = None) -> None:
        self._home = home if isinstance(home, Home) else Home.locate(home)
        self._home.identity()  # a missing home is a better message than a missing daemon
        self._spent = False
        self._dial()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def status(self) -> messages.StatusReport:
        return self.call(messages.GetStatus(), messages.StatusReport)

    def peers(self) -> tuple[messages.PeerReport, ...]:
        return self.call(messages.GetPeers(), messages.PeersReport).peers

    def heads(self, limit: int | None = None) -> list[messages.HeadReport]:
        """The last `limit` heads, or all, oldest first."""
        return messages.read_heads(lambda request: self.call(request, messages.HeadsReport), limit)

    def events(self, limit: int = messages.MAX_EVENTS, after: int = 0) -> tuple[Event, ...]:
        """The last `limit` whose numbers are above `after`, oldest first."""
        return self.call(messages.GetEvents(limit=limit, after=after), messages.EventsReport).events

    def pause(self) -> None:
        self.call(messages.Pause(), messages.Done)

    def resume(self) -> None:
        self.call(messages.Resume(), messages.Done)

    def connect(self, address: str) -> None:
        """Have the daemon link to a member, by its address or its peer id. Raises why that failed."""
        self.call(Connect(address=address), messages.Done, _DIAL_S)

    def call(self, request: Record, result: type[ResultT], timeout_s: float = 30) -> ResultT:
        try:
            return self._call(request, result, timeout_s)
        except DaemonDownError:
            if not (isinstance(request, _REPEATABLE) and self._has_changed_runs()):
                raise
        return self._call(request, result, timeout_s)

    def _has_changed_runs(self) -> bool:
        """Since this client dialled, or at this moment. Each change truncates that file anew."""
        return is_changing_runs(self._home) or self._changed_at() != self._dialled_after

    def _changed_at(self) -> int | None:
        with suppress(OSError):
            return self._home.changing_file.stat().st_mtime_ns
        return None

    def _call(self, request: Record, result: type[ResultT], timeout_s: float) -> ResultT:
        if self._spent:
            self._socket.close()
            self._dial()
        self._spent = True  # an error ends the connection, and a late answer must not pass for the next
        self.send(request)
        answer = self.receive(result, timeout_s)
        if answer is None:
            raise P2pdError(
                "daemon_silent", f"The daemon did not answer within {timeout_s:g} s.", "Look at its log."
            )
        self._spent = False
        return answer

    def send(self, request: Record) -> None:
        try:
            self._socket.sendall(wire.request_line(request))
        except OSError:
            while self.receive(messages.Done, 0):  # it may have said why before it hung up
                pass
            raise self._down("has stopped") from None

    def receive(self, result: type[ResultT], timeout_s: float) -> ResultT | None:
        """The next message, or None if none is whole in time. A timeout of 0 never blocks."""
        deadline = time.monotonic() + timeout_s
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while (end := self._buffer.find(b"\n")) < 0:
            if not poller.poll(max(0.0, deadline - time.monotonic()) * 1000):
                return None
            try:
                data = self._socket.recv(1 << 20)
            except OSError:
                data = b""
            if not data:
                raise self._down("has stopped")
            self._buffer += data
        line = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        # A newer daemon may send more fields.
        return result.model_validate_json(json.dumps(wire.read_result(line)), extra="ignore")

    def _dial(self) -> None:
        deadline = time.monotonic() + _CHANGE_S
        while is_changing_runs(self._home) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        self._dialled_after = self._changed_at()
        file, self._buffer = self._home.socket_file, bytearray()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            if is_planted(file):
                raise ConnectionRefusedError
            with wire.socket_address(file) as address:
                self._socket.connect(address)
        except PermissionError:
            self.close()
            raise UsageError(
                "not_allowed", f"You may not use {file}.", "Run as its user, or join its group."
            ) from None
        except OSError:
            self.close()
            refuse_if_elsewhere(self._home)
            raise self._down("is not running") from None

    def _down(self, how: str) -> DaemonDownError:
        command = f"p2pd run --home {shlex.quote(str(self._home.path))}"
        if self._home.path == SERVICE_HOME:
            command = "sudo systemctl start p2pd"
        return DaemonDownError("daemon_down", f"The daemon {how}.", f"Start it with `{command}`.")
