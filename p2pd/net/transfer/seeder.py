"""Serving artifacts: telling neighbours what is held of what they want, and sending what they ask for."""

import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial

import trio

from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.wakeup import Wakeup
from p2pd.net.frames import (
    CHUNKS,
    MAX_GETS,
    MAX_INDEXES_PER_NOTE,
    MAX_WANTS,
    Coming,
    Get,
    Have,
    UnwantArtifact,
    WantArtifact,
)
from p2pd.net.link import Link
from p2pd.net.transfer.fetcher import Fetcher
from p2pd.store.artifacts import Artifacts

# A merge or a cut puts an artifact in the store without passing through here.
STORE_POLL_S = 0.04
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
    def __init__(self, artifacts: Artifacts, fetcher: Fetcher) -> None:
        self.changed = Wakeup()
        self._artifacts = artifacts
        self._fetcher = fetcher
        self._requesters: dict[Link, _Requester] = {}

    def attach(self, link: Link) -> None:
        requester = self._requesters[link] = _Requester()
        link.note_handlers[WantArtifact] = partial(self._on_want, requester)
        link.note_handlers[UnwantArtifact] = partial(self._on_unwant, requester)
        link.note_handlers[Get] = partial(self._on_get, requester)
        link.tasks.append(partial(self._serve, link, requester))

    def detach(self, link: Link) -> None:
        self._requesters.pop(link, None)

    async def run(self) -> None:
        while True:
            wanted = {artifact for requester in self._requesters.values() for artifact in requester.waiting}
            whole = set(filter(self._artifacts.has, wanted))
            for link, requester in self._requesters.items():
                for artifact, announced in list(requester.waiting.items()):
                    if artifact in whole:
                        link.post(Have(artifact=artifact, whole=True))
                        del requester.waiting[artifact]
                    else:
                        self._tell(link, artifact, announced)
            await self.changed.wait(STORE_POLL_S if wanted - whole else math.inf)

    def _tell(self, link: Link, artifact: str, announced: _Announced) -> None:
        arrived = self._fetcher.arrived(artifact)
        if arrived is not None and (announced.arrived is not arrived or announced.count < len(arrived)):
            start = announced.count if announced.arrived is arrived else 0
            news = tuple(arrived[start : start + MAX_INDEXES_PER_NOTE])
            announced.arrived, announced.count = arrived, start + len(news)
            link.post(Have(artifact=artifact, whole=False, chunks=news))
        elif (bytes_at := self._fetcher.bytes_at(artifact)) > announced.at + COMING_INTERVAL_S:
            announced.at = bytes_at
            link.post(Coming(artifact=artifact))

    def _on_want(self, requester: _Requester, want: WantArtifact) -> None:
        requester.waiting[want.artifact] = _Announced()
        if len(requester.waiting) > MAX_WANTS:
            raise Refusal("too_many_wants", f"More than {MAX_WANTS} artifacts are wanted at once.")
        self.changed.set()

    def _on_unwant(self, requester: _Requester, unwant: UnwantArtifact) -> None:
        requester.waiting.pop(unwant.artifact, None)
        requester.gets = deque(
            get if get and get.artifact != unwant.artifact else None for get in requester.gets
        )

    def _on_get(self, requester: _Requester, get: Get) -> None:
        if len(requester.gets) >= MAX_GETS:
            raise Refusal("too_many_requests", f"More than {MAX_GETS} chunks are asked for at once.")
        requester.gets.append(get)
        requester.wakeup.set()

    async def _serve(self, link: Link, requester: _Requester) -> None:
        stream = await (await link.bulk()).open(CHUNKS)
        while True:
            await requester.wakeup.wait()
            while requester.gets and link.is_open:
                get = requester.gets.popleft()
                await stream.send(await trio.to_thread.run_sync(self._read, get) if get else b"")

    def _read(self, get: Get) -> bytes:
        try:
            if get.chunk is not None:
                return self._artifacts.read_chunk(get.artifact, get.chunk) or b""
            descriptor = self._artifacts.descriptor(get.artifact)
            return descriptor.encode() if descriptor else b""
        except (OSError, P2pdError):  # this node's disk is no reason to drop the link
            return b""
