"""Serving artifacts: telling neighbours what is held of what they want, and sending what they ask for."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import trio

from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.wakeup import Wakeup
from p2pd.net import frames
from p2pd.net.frames import Coming, Get, Have, UnwantArtifact, WantArtifact
from p2pd.net.link import Link
from p2pd.net.transfer.download import DownloadState
from p2pd.store.artifacts import Artifacts

COMING_INTERVAL_S = 1.0


@dataclass
class _Announced:
    """How much of a download in progress a neighbour has heard of."""

    arrived: list[int] | None = None
    count: int = 0
    at: float = field(default_factory=trio.current_time)


@dataclass
class _Requester:
    waiting: dict[str, _Announced] = field(default_factory=dict)  # wanted, and not yet announced as whole
    gets: deque[Get | None] = field(default_factory=deque)  # None was withdrawn, and is answered empty
    wakeup: Wakeup = field(default_factory=Wakeup)


class Seeder:
    """Owns what each neighbour wants and has asked for, and what it has been told."""

    def __init__(self, artifacts: Artifacts, downloads: Mapping[str, DownloadState]) -> None:
        self.changed = Wakeup()
        self._artifacts = artifacts
        self._downloads = downloads
        self._requesters: dict[Link, _Requester] = {}
        self._to_look_up: set[str] = set()  # wanted or added since the store was last asked

    def attach(self, link: Link) -> None:
        requester = self._requesters[link] = _Requester()
        link.note_handlers[WantArtifact] = partial(self._on_want, requester)
        link.note_handlers[UnwantArtifact] = partial(self._on_unwant, requester)
        link.note_handlers[Get] = partial(self._on_get, requester)
        link.tasks.append(partial(self._serve, link, requester))

    def detach(self, link: Link) -> None:
        self._requesters.pop(link, None)

    async def run(self) -> None:
        token = trio.lowlevel.current_trio_token()

        def on_added(artifact_id: str) -> None:
            with suppress(trio.RunFinishedError):  # the adding thread may outlive the loop
                token.run_sync_soon(self._look_up_soon, artifact_id)

        self._artifacts.on_added.append(on_added)
        try:
            while True:
                await self.changed.wait()
                self._announce()
        finally:
            self._artifacts.on_added.remove(on_added)

    def _look_up_soon(self, artifact_id: str) -> None:
        self._to_look_up.add(artifact_id)
        self.changed.set()

    def _announce(self) -> None:
        wanted = {artifact for requester in self._requesters.values() for artifact in requester.waiting}
        whole = set(filter(self._artifacts.has, wanted & self._to_look_up))
        self._to_look_up.clear()
        for link, requester in self._requesters.items():
            for artifact, announced in list(requester.waiting.items()):
                if artifact in whole:
                    link.post(Have(artifact=artifact, whole=True))
                    del requester.waiting[artifact]
                elif download := self._downloads.get(artifact):
                    self._announce_partial(link, download, announced)

    def _announce_partial(self, link: Link, download: DownloadState, announced: _Announced) -> None:
        arrived = download.arrived
        if arrived is not None and (announced.arrived is not arrived or announced.count < len(arrived)):
            start = announced.count if announced.arrived is arrived else 0
            news = tuple(arrived[start : start + frames.MAX_INDEXES_PER_NOTE])
            announced.arrived, announced.count = arrived, start + len(news)
            link.post(Have(artifact=download.ref.id, whole=False, chunks=news))
            self.changed.set()  # there may be more than one note holds
        elif download.bytes_at() > announced.at + COMING_INTERVAL_S:
            announced.at = download.bytes_at()
            link.post(Coming(artifact=download.ref.id))

    def _on_want(self, requester: _Requester, want: WantArtifact) -> None:
        requester.waiting[want.artifact] = _Announced()
        if len(requester.waiting) > frames.MAX_WANTS:
            raise Refusal("too_many_wants", f"More than {frames.MAX_WANTS} artifacts are wanted at once.")
        self._look_up_soon(want.artifact)

    def _on_unwant(self, requester: _Requester, unwant: UnwantArtifact) -> None:
        requester.waiting.pop(unwant.artifact, None)
        for index, get in enumerate(requester.gets):
            if get and get.artifact == unwant.artifact:
                requester.gets[index] = None

    def _on_get(self, requester: _Requester, get: Get) -> None:
        if len(requester.gets) >= frames.MAX_GETS:
            raise Refusal("too_many_requests", f"More than {frames.MAX_GETS} chunks are asked for at once.")
        requester.gets.append(get)
        requester.wakeup.set()

    async def _serve(self, link: Link, requester: _Requester) -> None:
        stream = await (await link.bulk()).open(frames.CHUNKS)
        while True:
            await requester.wakeup.wait()
            while requester.gets and link.is_open:
                get = requester.gets.popleft()
                data = await trio.to_thread.run_sync(self._read, get) if get else b""
                await stream.send(data)

    def _read(self, get: Get) -> bytes:
        try:
            if get.chunk is not None:
                return self._artifacts.read_chunk(get.artifact, get.chunk) or b""
            descriptor = self._artifacts.descriptor(get.artifact)
            return descriptor.encode() if descriptor else b""
        except (OSError, P2pdError):  # this node's disk is no reason to drop the link
            return b""
