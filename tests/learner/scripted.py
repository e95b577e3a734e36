"""The daemon's end of the control socket, with the test giving the orders.

Real daemons order cuts by the clock. This one lets a test put an order between two chosen steps.
"""

import json
import queue
import socket
import threading
from pathlib import Path

import tomli_w
from safetensors.torch import load_file, save_file

from p2pd.control import wire
from p2pd.control.learner_messages import Description, Found, Orders
from p2pd.core.canonical import digest
from p2pd.core.config_reader import check_settings
from p2pd.core.descriptor import ArtifactRef
from p2pd.core.genesis import Base, Genesis
from p2pd.core.home import Home, Identity
from p2pd.core.keys import Key
from p2pd.core.manifest import RunSettings
from p2pd.core.membership import Credential, Grant
from p2pd.core.records import Head, SignedHead, Start
from p2pd.store.store import HeadFiles
from p2pd.tensors.inventory import layout_hash, schema_hash

RUN = "0" * 64
WAIT_S = 240


def make_home(path: Path, **node) -> Home:
    home, key = Home(path), Key.generate()
    home.handover_folder.mkdir(parents=True)
    grant = Grant(run=RUN, invite=key.public)
    credential = Credential.enrol(grant, key.sign(grant.id), key, key.public)
    home.identity_file.write_text(Identity(owner=key.public, credential=credential).model_dump_json())
    home.settings_file.write_text(tomli_w.dumps(node))
    return home


class ScriptedDaemon:
    def __init__(self, path: Path, run: dict | None = None, **node) -> None:
        self.home = make_home(path, **node)
        self.settings = check_settings({"name": "test", **(run or {})}, RunSettings, "run.toml")
        self.base_folder = path / "base"
        self.genesis = self.orders = self._session = None
        self.reports = queue.Queue()
        self._listener = socket.socket(socket.AF_UNIX)
        with wire.socket_address(self.home.socket_file) as address:
            self._listener.bind(address)
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        for each in filter(None, (self._listener, self._session)):
            if each.fileno() >= 0:
                each.shutdown(socket.SHUT_RDWR)
                each.close()

    def restart(self) -> None:
        """As the learner sees it."""
        self._session.shutdown(socket.SHUT_RDWR)

    def order(self, **changes) -> None:
        self.orders = self.orders.replace(**changes)
        self._session.sendall(wire.result_line(self.orders))

    def order_cut(self) -> None:
        self.order(cuts=self.orders.cuts + 1)

    def order_head(self, tensors, *, epoch=None, **changes) -> None:
        """Make `tensors` the next head. None stands for one whose file is pruned already."""
        tip = self.orders.tip
        head = digest("head", [tip.head])
        file = self.home.path / head
        if tensors is not None:
            save_file({path: value.float().contiguous().clone() for path, value in tensors.items()}, file)
        start = Start(head=head, parent=tip.head, epoch=epoch or tip.epoch, round=tip.round + 1)
        self.order(tip=start, weights_file=str(file), **changes)

    def tip(self):
        return load_file(self.orders.weights_file)

    def head_files(self) -> HeadFiles:
        """The tip, as a store would give it to `export`."""
        signed = SignedHead.sign(Head.first(self.genesis), Key.generate(), self.home.identity().credential)
        base = {path.name: path for path in self.base_folder.iterdir()}
        return HeadFiles(self.genesis, signed, Path(self.orders.weights_file), base, descriptor=None)

    def next_report(self, *ops: str) -> dict:
        """The next report of one of these kinds. A cut comes with its tensors."""
        while (report := self.reports.get(timeout=WAIT_S))["op"] not in ops:
            pass
        if report["op"] == "cut":
            report["tensors"] = load_file(self.home.handover_folder / report["file"])
        return report

    def _accept(self) -> None:
        try:
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()
        except OSError:
            return

    def _serve(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as lines:
            try:
                for line in lines:
                    self._answer(connection, json.loads(line))
            except ConnectionError:
                return

    def _answer(self, connection: socket.socket, message: dict) -> None:
        del message["version"]
        if message["op"] == "found":
            self._found(Found.model_validate_json(json.dumps(message)))
        if message["op"] in ("describe", "found"):
            description = Description(
                peer_id=self.home.identity().peer_id,
                settings=self.settings,
                handover_folder=str(self.home.handover_folder),
                may_found=self.genesis is None,
                genesis=self.genesis,
                base_folder=str(self.base_folder),
            )
            connection.sendall(wire.result_line(description))
        elif message["op"] == "attach":
            self._session = connection
            self.order()
        self.reports.put(message)

    def _found(self, found: Found) -> None:
        self.base_folder.mkdir()
        for name, file in found.base_files.items():
            (self.home.handover_folder / file).rename(self.base_folder / name)
        weights = load_file(self.home.handover_folder / found.weights)
        first = self.home.path / "first"
        save_file({path: value.float() for path, value in weights.items()}, first)
        tip = Start(head=digest("head", 0), parent=RUN, epoch=0, round=0)
        self.orders = Orders(cuts=0, tip=tip, weights_file=str(first), paused=False, finished=False)
        self.genesis = Genesis(
            run=RUN,
            tensors=found.tensors,
            schema_hash=schema_hash(found.tensors),
            layout_hash=layout_hash(found.tensors),
            weights=ArtifactRef(id=RUN, length=first.stat().st_size),
            base=Base(id=found.base_id, fingerprint=found.base_fingerprint, length=found.base_length),
            adapter=found.adapter,
        )
