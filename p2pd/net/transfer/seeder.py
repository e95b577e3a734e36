"""Serving artifacts: telling neighbours what is held of what they want, and sending what they ask for."""

import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial

import trio

from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.wakeup import Wakeup
from p2pd.net.frames import CHUNKS, MAX_GETS, MAX_INDEXES_PER_NOTE, MAX_WANTS, Coming, Get, Have, Unwant, Want
from p2pd.net.link import Link
from p2pd.net.transfer.fetcher import Fetcher
from p2pd.store.artifacts import Artifacts

# A merge or a cut puts an artifact in the store without passing through here.
STORE_POLL_S = 0.04
COMING_INTERVAL_S = 1.0


@dataclass
class _Told:
    """How much of a download in progress a neighbour has heard of."""

    arrived: list[int] | None = None
    count: int = 0
    at: float = field(default_factory=trio.current_time)


@dataclass
class _Taker:
    waiting: dict[str, _Told] = field(default_factory=dict)  # wanted, and not yet announced as whole
    gets: deque[Get | None] = field(default_factory=deque)  # None was withdrawn, and is answered empty
    bell: Wakeup = field(default_factory=Wakeup)


class Seeder:
    def __init__(self, artifacts: Artifacts, fetcher: Fetcher) -> None:
        self.changed = Wakeup()
        self._artifacts = artifacts
        self._fetcher = fetcher
        self._takers: dict[Link, _Taker] = {}

    def attach(self, link: Link) -> None:
        taker = self._takers[link] = _Taker()
        link.note_handlers[Want] = partial(self._on_want, taker)
        link.note_handlers[Unwant] = partial(self._on_unwant, taker)
        link.note_handlers[Get] = partial(self._on_get, taker)
        link.tasks.append(partial(self._serve, link, taker))

    def detach(self, link: Link) -> None:
        self._takers.pop(link, None)

    async def run(self) -> None:
        while True:
            wanted = {artifact for taker in self._takers.values() for artifact in taker.waiting}
            whole = set(filter(self._artifacts.has, wanted))
            for link, taker in self._takers.items():
                for artifact, told in list(taker.waiting.items()):
                    if artifact in whole:
                        link.post(Have(artifact=artifact, whole=True))
                        del taker.waiting[artifact]
                    else:
                        self._tell(link, artifact, told)
            await self.changed.wait(STORE_POLL_S if wanted - whole else math.inf)

    def _tell(self, link: Link, artifact: str, told: _Told) -> None:
        arrived = self._fetcher.arrived(artifact)
        if arrived is not None and (told.arrived is not arrived or told.count < len(arrived)):
            start = told.count if told.arrived is arrived else 0
            news = tuple(arrived[start : start + MAX_INDEXES_PER_NOTE])
            told.arrived, told.count = arrived, start + len(news)
            link.post(Have(artifact=artifact, whole=False, chunks=news))
        elif (bytes_at := self._fetcher.bytes_at(artifact)) > told.at + COMING_INTERVAL_S:
            told.at = bytes_at
            link.post(Coming(artifact=artifact))

    def _on_want(self, taker: _Taker, want: Want) -> None:
        taker.waiting[want.artifact] = _Told()
        if len(taker.waiting) > MAX_WANTS:
            raise Refusal("too_many_wants", f"More than {MAX_WANTS} artifacts are wanted at once.")
        self.changed.set()

    def _on_unwant(self, taker: _Taker, unwant: Unwant) -> None:
        taker.waiting.pop(unwant.artifact, None)
        taker.gets = deque(get if get and get.artifact != unwant.artifact else None for get in taker.gets)

    def _on_get(self, taker: _Taker, get: Get) -> None:
        if len(taker.gets) >= MAX_GETS:
            raise Refusal("too_many_requests", f"More than {MAX_GETS} chunks are asked for at once.")
        taker.gets.append(get)
        taker.bell.set()

    async def _serve(self, link: Link, taker: _Taker) -> None:
        stream = await (await link.bulk()).open(CHUNKS)
        while True:
            await taker.bell.wait()
            while taker.gets and link.is_open:
                get = taker.gets.popleft()
                await stream.send(await trio.to_thread.run_sync(self._read, get) if get else b"")

    def _read(self, get: Get) -> bytes:
        try:
            if get.chunk is not None:
                return self._artifacts.read_chunk(get.artifact, get.chunk) or b""
            descriptor = self._artifacts.descriptor(get.artifact)
            return descriptor.encode() if descriptor else b""
        except (OSError, P2pdError):  # this node's disk is no reason to drop the link
            return b""
