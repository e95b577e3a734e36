"""Downloading artifacts from whichever neighbours hold them.

A job wants its artifact from every neighbour, and each answers with what it holds, now or later. Every
donor has one queue of requests, shared by all jobs and answered in order, so a fast donor simply takes more.
"""

import math
import random
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio

from p2pd.core.bell import Bell
from p2pd.core.canonical import MAX_RECORD_BYTES
from p2pd.core.descriptor import ArtifactRef, Descriptor
from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.text import short
from p2pd.net.connection import Stream
from p2pd.net.errors import LinkError
from p2pd.net.frames import CHUNKS, MAX_WANTS, Coming, Get, Have, Unwant, Want
from p2pd.net.link import BULK_WINDOW_BYTES, Link
from p2pd.net.plans import Donor, Job, Offer, Part, Request, Transfer
from p2pd.store.artifacts import Artifacts, Download

MAX_AHEAD_BYTES = 128 << 20  # from all donors together
STALL_S = 90.0

_WANT_AGAIN_S = 1.0
_TICK_S = 0.1
_FLUSH_CHUNKS = 16
_PROGRESS_BYTES = 2048  # more than keep-alives amount to


class Fetcher:
    def __init__(self, artifacts: Artifacts) -> None:
        self.on_arrival: Callable[[], None] = lambda: None
        self._artifacts = artifacts
        self._jobs: OrderedDict[str, Job] = OrderedDict()
        self._donors: dict[Link, Donor] = {}
        self._start, self._started = trio.open_memory_channel[Job](MAX_WANTS)
        self._bell = Bell()

    def arrived(self, artifact_id: str) -> list[int] | None:
        """The growing list of chunks in a download in progress."""
        job = self._jobs.get(artifact_id)
        return job.arrived if job else None

    def transfers(self) -> list[Transfer]:
        return [job.progress() for job in self._jobs.values()]

    def bytes_at(self, artifact_id: str) -> float:
        job = self._jobs.get(artifact_id)
        return job.bytes_at() if job else -math.inf

    def attach(self, link: Link) -> None:
        donor = self._donors[link] = Donor(link)
        link.note_handlers[Have] = partial(self._on_have, donor)
        link.note_handlers[Coming] = partial(self._on_coming, donor)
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

    def _open_job(self, ref: ArtifactRef, prefer: str | None) -> Job | None:
        if len(self._jobs) >= MAX_WANTS:
            return None
        job = self._jobs[ref.id] = Job(ref, prefer)
        self._start.send_nowait(job)
        for link in self._donors:
            link.post(Want(artifact=ref.id))
        self._bell.ring()
        return job

    async def _wait(self, job: Job, asked_at: float, patience_s: float) -> bool:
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

    async def _run_job(self, job: Job) -> None:
        download = None
        try:
            with job.scope:
                job.descriptor = await self._get_descriptor(job)
                download = await trio.to_thread.run_sync(self._artifacts.download, job.descriptor)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_flush_meanwhile, job, download)
                    await self._fill(job, download)
                    nursery.cancel_scope.cancel()
                job.deliveries.close()
                await trio.to_thread.run_sync(download.finish)
        except* (OSError, P2pdError) as errors:
            job.error = errors.exceptions[0]
        finally:
            job.deliveries.close()
            if download:
                download.close()
            del self._jobs[job.ref.id]
            for link in self._donors:
                link.post(Unwant(artifact=job.ref.id))
            job.done.set()
            self.on_arrival()

    async def _get_descriptor(self, job: Job) -> Descriptor:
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

    async def _fill(self, job: Job, download: Download) -> None:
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

    def _distrust(self, job: Job, donor: Donor, part: Part, refusal: Refusal) -> None:
        if job.want_again_at.get(donor) != math.inf:
            donor.link.refuse(refusal)
        job.offers.pop(donor, None)
        job.want_again_at[donor] = math.inf
        job.take_back(part)
        self._bell.ring()

    def _on_have(self, donor: Donor, have: Have) -> None:
        job = self._jobs.get(have.artifact)
        if job is None or donor in job.want_again_at:
            return
        offer = job.offers.setdefault(donor, Offer())
        offer.whole |= have.whole
        offer.chunks.update(
            index
            for index in have.chunks
            if job.arrived is None or index in job.unasked or index in job.asked
        )
        self._bell.ring()

    def _on_coming(self, donor: Donor, coming: Coming) -> None:
        if (job := self._jobs.get(coming.artifact)) and donor not in job.want_again_at:
            job.promised_at = trio.current_time()

    async def _receive(self, donor: Donor, stream: Stream) -> None:
        await stream.widen(BULK_WINDOW_BYTES)
        while True:
            size_bytes = await stream.next_size(MAX_RECORD_BYTES)
            if not donor.requests:
                raise Refusal("unasked", "A chunk came that nobody asked for.")
            if donor.requests[0].part is not None and size_bytes > donor.requests[0].size_bytes:
                raise Refusal("too_large", "A chunk is longer than its descriptor says.")
            data = await stream.read(size_bytes)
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

    def _note_progress(self, donor: Donor, now: float) -> None:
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
                    request = Request(job, part, job.size_bytes(part), now)
                    donor.requests.append(request)
                    donor.ahead_bytes += request.size_bytes
                    donor.link.post(Get(artifact=job.ref.id, chunk=part))
                    job.unasked.pop(part, None)
                    job.asked[part] = now
                    self._jobs.move_to_end(job.ref.id)
                    return True
        return False


async def _flush_meanwhile(job: Job, download: Download) -> None:
    """Let the disk work while chunks arrive, so that little is left for the sync at the end."""
    flushed = 0
    while True:
        await trio.sleep(_TICK_S)
        if (arrived := len(job.arrived or ())) >= flushed + _FLUSH_CHUNKS:
            flushed = arrived
            await trio.to_thread.run_sync(download.flush)


def _rank(job: Job, donor: Donor) -> tuple[int, bool]:
    return donor.ahead_bytes, donor.link.peer_id != job.prefer


def _read_descriptor(artifact_id: str, data: bytes) -> Descriptor:
    descriptor = Descriptor.decode(data)
    if descriptor.id != artifact_id:
        raise Refusal("bad_descriptor", f"The descriptor of artifact {short(artifact_id)} has another id.")
    return descriptor
