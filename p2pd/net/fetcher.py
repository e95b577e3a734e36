"""Downloading artifacts from whichever neighbours hold them.

A job wants its artifact from every neighbour, and each answers with what it holds, now or later. Every
donor has one queue of requests, shared by all jobs and answered in order, so a fast donor simply takes more.
"""

import math
import random
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import trio

from p2pd.core.canonical import MAX_RECORD_BYTES
from p2pd.core.descriptor import ArtifactRef, Descriptor
from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.text import short
from p2pd.net.connection import Stream
from p2pd.net.errors import LinkError
from p2pd.net.frames import CHUNKS, MAX_GETS, MAX_WANTS, Get, Have, Unwant, Want
from p2pd.net.link import BULK_WINDOW_BYTES, Link
from p2pd.net.pacing import Bell
from p2pd.store.artifacts import Artifacts, Download

MIN_AHEAD_BYTES = 2 << 20
MAX_AHEAD_BYTES = 128 << 20  # from all donors together
STALL_S = 90.0

_AHEAD_S = 0.25  # of a donor's rate, beyond its round trip
_OVERDUE_S = 1.0
_UNTRIED_OVERDUE_S = 3.0
_WANT_AGAIN_S = 1.0
_TICK_S = 0.1
_PROGRESS_BYTES = 2048  # more than keep-alives amount to
_DESCRIPTOR_GUESS_BYTES = 4096

Part = int | None  # a chunk's index, or None for the descriptor


@dataclass(eq=False)
class _Request:
    job: "_Job"
    part: Part
    size_bytes: int
    asked_at: float


@dataclass(eq=False)
class _Donor:
    link: Link
    requests: deque[_Request] = field(default_factory=deque)
    ahead_bytes: int = 0
    bytes_per_s: float | None = None
    answered_at: float = -math.inf
    progress_at: float = -math.inf
    progress_bytes: int = 0

    @property
    def has_room(self) -> bool:
        needed = (self.bytes_per_s or 0) * (2 * (self.link.rtt_s or 0) + _AHEAD_S)
        limit = min(BULK_WINDOW_BYTES, max(MIN_AHEAD_BYTES, needed))
        return self.ahead_bytes < limit and len(self.requests) < MAX_GETS

    def patience_s(self, size_bytes: int) -> float:
        """How long a request may wait on another donor before this one, if idle, is asked as well."""
        return _OVERDUE_S + 3 * size_bytes / self.bytes_per_s if self.bytes_per_s else _UNTRIED_OVERDUE_S

    def answered(self, size_bytes: int) -> _Request:
        request, now = self.requests.popleft(), trio.current_time()
        self.ahead_bytes -= request.size_bytes
        if size_bytes and request.part is not None:
            took_s = max(now - max(request.asked_at, self.answered_at), 1e-6)
            # Average the time and not the rate, or one answer that was already waiting would count for much.
            s_per_byte = took_s / size_bytes
            self.bytes_per_s = 1 / (
                0.7 / self.bytes_per_s + 0.3 * s_per_byte if self.bytes_per_s else s_per_byte
            )
        self.answered_at = now
        return request


@dataclass
class _Offer:
    whole: bool = False
    chunks: set[int] = field(default_factory=set)

    def covers(self, part: Part) -> bool:
        return self.whole or part is None or part in self.chunks


class _Job:
    def __init__(self, ref: ArtifactRef, prefer: str | None) -> None:
        self.ref = ref
        self.prefer = prefer
        self.descriptor: Descriptor | None = None
        self.arrived: list[int] | None = None
        self.unasked: OrderedDict[Part, None] = OrderedDict.fromkeys([None])
        self.asked: dict[Part, float] = {}  # when last
        self.offers: dict[_Donor, _Offer] = {}
        self.want_again_at: dict[_Donor, float] = {}  # infinity for a donor that sent wrong bytes
        self.deliver, self.deliveries = trio.open_memory_channel[tuple[_Donor, Part, bytes]](2)
        self.progress_at = trio.current_time()
        self.waiters = 0
        self.scope = trio.CancelScope()
        self.done = trio.Event()
        self.error: Exception | None = None

    def size_bytes(self, part: Part) -> int:
        return (
            self.descriptor.chunks[part].length
            if self.descriptor and part is not None
            else _DESCRIPTOR_GUESS_BYTES
        )

    def next_parts(self, donor: _Donor, now: float) -> list[Part]:
        """The part to ask this donor for, if any. A list, because None is a part."""
        if (offer := self.offers.get(donor)) is None:
            return []
        offered = self.unasked if offer.whole else chain([None], offer.chunks)
        for part in offered:
            if part in self.unasked:
                return [part]
        if not donor.requests:
            for part, asked_at in self.asked.items():
                if offer.covers(part) and now - asked_at > donor.patience_s(self.size_bytes(part)):
                    return [part]
        return []

    def take_back(self, part: Part) -> None:
        if self.asked.pop(part, None) is not None:
            self.unasked[part] = None
            self.unasked.move_to_end(part, last=False)

    def last_progress_at(self) -> float:
        """Waiting in line at a donor that is busy sending counts, or a slow link would never finish."""
        if not self.unasked and not self.asked:
            return trio.current_time()  # only this node's disk is left to wait for
        useful = (donor for donor, offer in self.offers.items() if offer.whole or offer.chunks)
        return max([self.progress_at, *(donor.progress_at for donor in useful)])


class Fetcher:
    def __init__(self, artifacts: Artifacts) -> None:
        self.on_arrival: Callable[[], None] = lambda: None
        self._artifacts = artifacts
        self._jobs: OrderedDict[str, _Job] = OrderedDict()
        self._donors: dict[Link, _Donor] = {}
        self._start, self._started = trio.open_memory_channel[_Job](MAX_WANTS)
        self._bell = Bell()

    def arrived(self, artifact_id: str) -> list[int] | None:
        job = self._jobs.get(artifact_id)
        return job.arrived if job else None

    def attach(self, link: Link) -> None:
        donor = self._donors[link] = _Donor(link)
        link.note_handlers[Have] = partial(self._on_have, donor)
        link.bulk_handlers[CHUNKS] = partial(self._receive, donor)
        for artifact_id in self._jobs:
            link.post(Want(artifact=artifact_id))

    def detach(self, link: Link) -> None:
        if donor := self._donors.pop(link, None):
            for job in self._jobs.values():
                job.offers.pop(donor, None)
                job.want_again_at.pop(donor, None)
            for request in donor.requests:
                request.job.take_back(request.part)
            self._bell.ring()

    async def fetch(self, ref: ArtifactRef, patience_s: float, prefer: str | None) -> bool:
        asked_at = trio.current_time()
        await trio.lowlevel.checkpoint()
        while not self._artifacts.has(ref.id):
            job = self._jobs.get(ref.id) or self._open_job(ref, prefer)
            if job is None or job.ref != ref or job.scope.cancel_called:
                # Too many jobs, or one for this id that is closing or was given another length.
                if trio.current_time() > asked_at + patience_s:
                    return False
                await trio.sleep(_TICK_S / 10)
            elif not await self._wait(job, asked_at, patience_s):
                return False
        return True

    def _open_job(self, ref: ArtifactRef, prefer: str | None) -> _Job | None:
        if len(self._jobs) >= MAX_WANTS:
            return None
        job = self._jobs[ref.id] = _Job(ref, prefer)
        self._start.send_nowait(job)
        for link in self._donors:
            link.post(Want(artifact=ref.id))
        self._bell.ring()
        return job

    async def _wait(self, job: _Job, asked_at: float, patience_s: float) -> bool:
        job.waiters += 1
        try:
            while not job.done.is_set():
                deadline = max(asked_at, job.last_progress_at()) + patience_s
                if deadline <= trio.current_time():
                    return False
                with trio.move_on_at(deadline):
                    await job.done.wait()
        finally:
            job.waiters -= 1
            if not job.waiters:
                job.scope.cancel()
        if job.error:
            raise job.error
        return True

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._schedule)
            async for job in self._started:
                nursery.start_soon(self._run_job, job)

    async def _run_job(self, job: _Job) -> None:
        download = None
        try:
            with job.scope:
                job.descriptor = await self._get_descriptor(job)
                download = await trio.to_thread.run_sync(self._artifacts.download, job.descriptor)
                await self._fill(job, download)
                job.deliveries.close()
                await trio.to_thread.run_sync(download.finish)
        except (OSError, P2pdError) as error:
            job.error = error
        finally:
            job.deliveries.close()
            if download:
                download.close()
            del self._jobs[job.ref.id]
            for link in self._donors:
                link.post(Unwant(artifact=job.ref.id))
            job.done.set()
            self.on_arrival()

    async def _get_descriptor(self, job: _Job) -> Descriptor:
        while True:
            donor, _, data = await job.deliveries.receive()
            try:
                descriptor = await trio.to_thread.run_sync(_read_descriptor, job.ref.id, data)
            except Refusal as refusal:
                self._distrust(job, donor, None, refusal)
                continue
            if descriptor.length != job.ref.length:
                # The donor is right and the record that gave the length is not, so nobody can supply it.
                job.offers.clear()
                job.want_again_at = dict.fromkeys(self._donors.values(), math.inf)
                job.take_back(None)
                continue
            job.asked.clear()
            job.unasked.clear()
            return descriptor

    async def _fill(self, job: _Job, download: Download) -> None:
        missing = download.missing()
        # Nodes that start at different chunks have something to give each other.
        first = random.randrange(len(missing) or 1)
        job.unasked = OrderedDict.fromkeys(missing[first:] + missing[:first])
        job.arrived = [index for index in range(len(download.descriptor.chunks)) if index not in job.unasked]
        for offer in job.offers.values():
            offer.chunks.intersection_update(missing)
        job.progress_at = trio.current_time()
        while job.unasked or job.asked:
            self.on_arrival()
            self._bell.ring()
            donor, part, data = await job.deliveries.receive()
            if part is None or not (part in job.asked or part in job.unasked):
                continue  # another donor was faster
            try:
                await trio.to_thread.run_sync(download.write, part, data)
            except Refusal as refusal:
                self._distrust(job, donor, part, refusal)
                continue
            job.asked.pop(part, None)
            job.unasked.pop(part, None)
            job.arrived.append(part)
            job.progress_at = trio.current_time()
            for offer in job.offers.values():
                offer.chunks.discard(part)
        self.on_arrival()

    def _distrust(self, job: _Job, donor: _Donor, part: Part, refusal: Refusal) -> None:
        if job.want_again_at.get(donor) != math.inf:
            donor.link.refuse(refusal)
        job.offers.pop(donor, None)
        job.want_again_at[donor] = math.inf
        job.take_back(part)
        self._bell.ring()

    def _on_have(self, donor: _Donor, have: Have) -> None:
        job = self._jobs.get(have.artifact)
        if job is None or donor in job.want_again_at:
            return
        offer = job.offers.setdefault(donor, _Offer())
        offer.whole |= have.whole
        offer.chunks.update(
            index
            for index in have.chunks
            if job.arrived is None or index in job.unasked or index in job.asked
        )
        self._bell.ring()

    async def _receive(self, donor: _Donor, stream: Stream) -> None:
        await stream.widen(BULK_WINDOW_BYTES)
        while True:
            data = await stream.receive(MAX_RECORD_BYTES)
            if not donor.requests:
                raise Refusal("unasked", "A chunk came that nobody asked for.")
            request = donor.answered(len(data))
            job = request.job
            self._bell.ring()
            if not data:  # pruned or damaged since it was offered
                job.offers.pop(donor, None)
                job.want_again_at.setdefault(donor, trio.current_time() + _WANT_AGAIN_S)
                job.take_back(request.part)
                continue
            try:
                with suppress(trio.BrokenResourceError):  # the job is over
                    await job.deliver.send((donor, request.part, data))
            except trio.Cancelled:
                job.take_back(request.part)
                raise

    async def _schedule(self) -> None:
        while True:
            busy = self._jobs or any(donor.requests for donor in self._donors.values())
            await self._bell.wait(_TICK_S if busy else math.inf)
            now = trio.current_time()
            for donor in self._donors.values():
                self._note_progress(donor, now)
            for job in self._jobs.values():
                for donor in [donor for donor, at in job.want_again_at.items() if at <= now]:
                    del job.want_again_at[donor]
                    donor.link.post(Want(artifact=job.ref.id))
            while self._ask_once(now):
                pass

    def _note_progress(self, donor: _Donor, now: float) -> None:
        received_bytes = donor.link.bulk_received_bytes
        if received_bytes >= donor.progress_bytes + _PROGRESS_BYTES:
            donor.progress_bytes, donor.progress_at = received_bytes, now
        if donor.requests and now - max(donor.progress_at, donor.requests[0].asked_at) > STALL_S:
            donor.link.close(LinkError("stalled", f"The peer sent no chunk for {STALL_S:g} s."))

    def _ask_once(self, now: float) -> bool:
        """Make one request for the job whose turn it is, of the donor with the shortest queue."""
        if sum(donor.ahead_bytes for donor in self._donors.values()) >= MAX_AHEAD_BYTES:
            return False
        for job in self._jobs.values():
            free = [donor for donor in job.offers if donor.has_room]
            for donor in sorted(free, key=partial(_rank, job)):
                for part in job.next_parts(donor, now):
                    request = _Request(job, part, job.size_bytes(part), now)
                    donor.requests.append(request)
                    donor.ahead_bytes += request.size_bytes
                    donor.link.post(Get(artifact=job.ref.id, chunk=part))
                    job.unasked.pop(part, None)
                    job.asked[part] = now
                    self._jobs.move_to_end(job.ref.id)
                    return True
        return False


def _rank(job: _Job, donor: _Donor) -> tuple[int, bool]:
    return donor.ahead_bytes, donor.link.peer_id != job.prefer


def _read_descriptor(artifact_id: str, data: bytes) -> Descriptor:
    descriptor = Descriptor.decode(data)
    if descriptor.id != artifact_id:
        raise Refusal("bad_descriptor", f"The descriptor of artifact {short(artifact_id)} has another id.")
    return descriptor
