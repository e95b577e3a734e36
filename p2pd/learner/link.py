"""A learner's connection to its daemon. Rank 0 holds it, and tells the others what it hears."""

import logging
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from p2pd.control.client import Client
from p2pd.control.learner_messages import (
    NOTE_SUFFIX,
    SPARE_CUT,
    Attach,
    Cut,
    CutNote,
    Describe,
    Description,
    Found,
    Orders,
)
from p2pd.core.canonical import Record
from p2pd.core.errors import DaemonDownError, P2pdError, Refusal
from p2pd.core.home import Home
from p2pd.learner.mapping import mapped_tensors
from p2pd.learner.ranks import Ranks

DAEMON_START_S = 10.0
_POLL_S = 0.2
_FOUND_TIMEOUT_S = 3600.0  # the daemon hashes the whole base first
_ATTACH_TIMEOUT_S = 300.0
_HANDOVER_MODE = 0o640  # the daemon may be another user in our group

log = logging.getLogger("p2pd")


class DaemonLink:
    """Owns the connection, and each cut until the daemon has committed it.

    Opening, `describe`, `found` and `attach` are collective. The rest is for rank 0 alone.
    """

    def __init__(self, home: Home) -> None:
        self.ranks = Ranks()
        self._client: Client | None = None
        self.home = home
        self._handover = home.handover_folder
        self._seat: tuple[Attach, Description] | None = None
        self._order: int | None = None  # the latest `cuts`, if the daemon acknowledges cuts
        self._uncommitted: list[tuple[Cut, BinaryIO]] = []  # an open file outlives its name
        try:
            self.ranks.decide(lambda: self._connect(home))
        except P2pdError:
            self.ranks.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._client:
            self._client.close()
        while self._uncommitted:
            self._uncommitted.pop()[1].close()
        self.ranks.close()

    def describe(self, *, builtin: bool = False) -> Description:
        """Wait until the run has a genesis, or the caller may make it.

        A run with a `[model]` is founded by the built-in learner alone, since peers need its base files.
        """
        while True:
            answer = self.ranks.decide(lambda: self._daemon.call(Describe(), Description))
            if answer.genesis or (answer.may_found and (builtin or answer.settings.model is None)):
                self._handover = Path(answer.handover_folder)
                return answer
            time.sleep(_POLL_S)

    def found(self, request: Found | None) -> None:
        """Send rank 0's request. If another learner was faster, its genesis stands."""
        self.ranks.decide(lambda: request and self._daemon.call(request, Description, _FOUND_TIMEOUT_S))

    def attach(self, request: Attach, description: Description) -> Orders:
        self._seat = request, description
        return self.ranks.decide(lambda: self._heard(self._daemon.call(request, Orders, _ATTACH_TIMEOUT_S)))

    def attach_again(self) -> Orders | None:
        """On a new connection, under the same id. None while the daemon is not ready for a learner."""
        assert self._seat
        request, before = self._seat
        self._daemon.close()
        self._client = Client(self.home)
        description = self._client.call(Describe(), Description, _ATTACH_TIMEOUT_S)
        if description.genesis is None:
            return None
        if description.genesis != before.genesis:
            raise P2pdError(
                "wrong_run", f"{self.home.path} now holds another run.", "Start this script again."
            )
        self._handover = Path(description.handover_folder)
        orders = self._heard(self._client.call(request, Orders, _ATTACH_TIMEOUT_S))
        for cut, file in self._uncommitted:
            self._send_again(cut, file)
        return orders

    @property
    def peer_id(self) -> str:
        assert self._seat
        return self._seat[1].peer_id

    @property
    def protocol(self) -> int:
        assert self._seat
        return self._seat[1].protocol

    @property
    def run(self) -> str:
        assert self._seat and self._seat[1].genesis
        return self._seat[1].genesis.run

    def report(self, report: Record) -> None:
        if not isinstance(report, Cut) or self._order is None:
            self._daemon.send(report)
            return
        try:
            self._uncommitted.append((report, (self._handover / report.file).open("rb")))
        except FileNotFoundError:  # a daemon empties the folder when it stops or starts
            raise DaemonDownError("daemon_down", "The daemon has stopped.", "Start it again.") from None
        self._leave_note(report)
        # The next daemon will publish it, so the work must leave the hand even if this one is gone.
        with suppress(DaemonDownError):  # listening meets that again
            self._daemon.send(report.replace(order=self._order))

    def latest_orders(self, timeout_s: float) -> Orders | None:
        latest = None
        while orders := self._daemon.receive(Orders, 0 if latest else timeout_s):
            latest = self._heard(orders)
        return latest

    def hand_over(self, write: Callable[[Path], object]) -> str:
        """Have `write` make a file for the daemon, and return its name. `write` may be collective."""
        path = self._handover / f"learner-{secrets.token_hex(8)}"
        if self.ranks.leads:
            with suppress(OSError):
                (self._handover / SPARE_CUT).replace(path)
        try:
            write(path)
            if self.ranks.leads:
                path.chmod(_HANDOVER_MODE)
        except (OSError, SafetensorError) as error:
            with suppress(OSError):
                path.unlink()
            # Shared memory may be full, and the daemon looks in both.
            self._handover = self.home.handover_folder
            raise P2pdError(
                "handover_failed",
                f"Cannot write to {path.parent}: {error}.",
                "Check permissions and free space.",
            ) from None
        return path.name

    def hand_over_tensors(self, tensors: Mapping[str, Tensor]) -> str:
        return self.hand_over(lambda path: save_file(dict(tensors), path, metadata={"format": "pt"}))

    def hand_over_file(self, file: Path) -> str:
        """Move `file` to the daemon."""
        return self.hand_over(lambda path: shutil.move(file, path))

    @property
    def _daemon(self) -> Client:
        assert self._client is not None, "only rank 0 talks to the daemon"
        return self._client

    def _heard(self, orders: Orders) -> Orders:
        self._order = None if orders.committed is None else orders.cuts
        while self._uncommitted and self._uncommitted[0][0].sequence < (orders.committed or 0):
            self._uncommitted.pop(0)[1].close()
        return orders

    def _leave_note(self, cut: Cut) -> None:
        """For the next daemon, in case this process dies with the present one."""
        assert self._seat
        path = self._handover / f"{cut.file}{NOTE_SUFFIX}"
        with suppress(OSError):  # the cut itself can go without it
            path.write_text(CutNote(attach_id=self._seat[0].attach_id, cut=cut).model_dump_json())
            path.chmod(_HANDOVER_MODE)

    def _send_again(self, cut: Cut, file: BinaryIO) -> None:
        try:
            name = self.hand_over(lambda path: shutil.copyfile(f"/proc/self/fd/{file.fileno()}", path))
        except P2pdError as error:
            log.warning("%s A cut of work %d that the last daemon missed is lost.", error.message, cut.work)
        else:
            self._daemon.send(cut.replace(file=name))

    def _connect(self, home: Home) -> None:
        deadline = time.monotonic() + DAEMON_START_S
        while self._client is None:
            try:
                self._client = Client(home)
            except DaemonDownError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_POLL_S)


def open_weights(orders: Orders) -> dict[str, Tensor] | None:
    """The tip's tensors, mapped, so that they outlive their file. None if that is gone already."""
    path = Path(orders.weights_file)
    try:
        return mapped_tensors(path)
    except (OSError, Refusal) as error:
        if not path.exists():
            return None
        raise P2pdError(
            "weights_unreadable", f"Cannot read the tip from {path}: {error}.", "Check its permissions."
        ) from None
