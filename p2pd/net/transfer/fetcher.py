"""Downloading artifacts from whichever neighbours hold them.

A download asks every neighbour for its artifact, and each answers with what it holds, now or later. A
donor has one queue of requests, shared by all downloads and answered in order, so a fast donor takes more.
"""

import math
import random
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio

from p2pd.core.canonical import MAX_RECORD_BYTES
from p2pd.core.descriptor import ArtifactRef, Descriptor
from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.text import short
from p2pd.core.wakeup import Wakeup
from p2pd.net.errors import LinkError
from p2pd.net.frames import CHUNKS, MAX_WANTS, Coming, Get, Have, UnwantArtifact, WantArtifact
from p2pd.net.link import BULK_WINDOW_BYTES, Link
from p2pd.net.transfer.download import Donor, DownloadState, Offer, Part, PartRequest
from p2pd.net.transport.connection import Stream
from p2pd.store.artifacts import Artifacts, Download

MAX_AHEAD_BYTES = 128 << 20  # from all donors together
STALL_S = 90.0

_WANT_AGAIN_S = 1.0
_TICK_S = 0.1
_FLUSH_CHUNKS = 16
_PROGRESS_BYTES = 2048  # more than keep-alives amount to


class Fetcher:
    """Owns the downloads in progress, and decides which part to ask of which donor."""

    def __init__(self, artifacts: Artifacts) -> None:
        self.on_progress: Callable[[], None] = lambda: None
        self._artifacts = artifacts
        self.downloads: OrderedDict[str, DownloadState] = OrderedDict()
        self._donors: dict[Link, Donor] = {}
        self._start, self._started = trio.open_memory_channel[DownloadState](MAX_WANTS)
        self._wakeup = Wakeup()

    def attach(self, link: Link) -> None:
        donor = self._donors[link] = Donor(link)
        link.note_handlers[Have] = partial(self._on_have, donor)
        link.note_handlers[Coming] = partial(self._on_coming, donor)
        link.bulk_handlers[CHUNKS] = partial(self._receive, donor)
        for download in self.downloads.values():
            self._want(download, link)

    def detach(self, link: Link) -> None:
        if donor := self._donors.pop(link, None):
            for download in self.downloads.values():
                download.wanted_from.discard(link)
                download.offers.pop(donor, None)
                download.want_again_at.pop(donor, None)
            for request in donor.requests:
                request.download.take_back(request.part)
            self._wakeup.set()

    async def fetch(self, ref: ArtifactRef, patience_s: float, prefer: str | None, ask_all: bool) -> bool:
        asked_at = trio.current_time()
        await trio.lowlevel.checkpoint()
        while not self._artifacts.has(ref.id):
            download = self.downloads.get(ref.id) or self._open_download(ref, prefer)
            if download and download.scope.cancel_called:
                await download.done.wait()  # it may still be re-hashing, which is no donor's delay
            elif download is None or download.ref != ref:
                # Too many downloads, or one for this id that was given another length.
                if trio.current_time() > asked_at + patience_s:
                    return False
                await trio.sleep(_TICK_S / 10)
            else:
                for link in self._donors:
                    if link.peer_id == prefer or (ask_all and not link.aside):
                        self._want(download, link)
                if not await self._wait(download, asked_at, patience_s):
                    return False
        return True

    def _want(self, download: DownloadState, link: Link) -> None:
        if link not in download.wanted_from:
            download.wanted_from.add(link)
            link.post(WantArtifact(artifact=download.ref.id))

    def _open_download(self, ref: ArtifactRef, prefer: str | None) -> DownloadState | None:
        if len(self.downloads) >= MAX_WANTS:
            return None
        download = self.downloads[ref.id] = DownloadState(ref, prefer)
        self._start.send_nowait(download)
        self._wakeup.set()
        return download

    async def _wait(self, download: DownloadState, asked_at: float, patience_s: float) -> bool:
        download.waiters += 1
        try:
            while not download.done.is_set():
                deadline = max(asked_at, download.last_progress_at()) + patience_s
                if deadline <= trio.current_time():
                    return False
                with trio.move_on_at(deadline):
                    await download.done.wait()
        finally:
            download.waiters -= 1
            if not download.waiters:
                download.scope.cancel()
        if download.error:
            raise download.error
        return True

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._schedule)
            async for download in self._started:
                nursery.start_soon(self._run_download, download)

    async def _run_download(self, download: DownloadState) -> None:
        file = None
        try:
            with download.scope:
                download.descriptor = await self._get_descriptor(download)
                file = await trio.to_thread.run_sync(self._artifacts.download, download.descriptor)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_flush_meanwhile, download, file)
                    await self._fill(download, file)
                    nursery.cancel_scope.cancel()
                download.deliveries.close()
                await trio.to_thread.run_sync(file.finish)
        except* (OSError, P2pdError) as errors:
            download.error = errors.exceptions[0]
        finally:
            download.deliveries.close()
            if file:
                file.close()
            del self.downloads[download.ref.id]
            for link in download.wanted_from:
                link.post(UnwantArtifact(artifact=download.ref.id))
            download.done.set()
            self.on_progress()

    async def _get_descriptor(self, download: DownloadState) -> Descriptor:
        while True:
            donor, _, data = await download.deliveries.receive()
            try:
                descriptor = await trio.to_thread.run_sync(_read_descriptor, download.ref.id, data)
            except Refusal as refusal:
                self._distrust(download, donor, None, refusal)
                continue
            if descriptor.length != download.ref.length:
                # The donor is right and the record that gave the length is not, so nobody can supply it.
                download.offers.clear()
                download.want_again_at = dict.fromkeys(self._donors.values(), math.inf)
                download.take_back(None)
                continue
            download.asked.clear()
            download.unasked.clear()
            return descriptor

    async def _fill(self, download: DownloadState, file: Download) -> None:
        missing = file.missing()
        # Nodes that start at different chunks have something to give each other.
        first = random.randrange(len(missing) or 1)
        download.unasked = OrderedDict.fromkeys(missing[first:] + missing[:first])
        download.arrived = sorted(set(range(len(file.descriptor.chunks))).difference(missing))
        for offer in download.offers.values():
            offer.chunks.intersection_update(missing)
        download.progress_at = trio.current_time()
        while download.unasked or download.asked:
            self.on_progress()
            self._wakeup.set()
            donor, part, data = await download.deliveries.receive()
            if part is None or not download.lacks(part):
                continue  # another donor was faster
            try:
                await trio.to_thread.run_sync(file.write, part, data)
            except Refusal as refusal:
                self._distrust(download, donor, part, refusal)
                continue
            download.asked.pop(part, None)
            download.unasked.pop(part, None)
            download.arrived.append(part)
            download.progress_at = trio.current_time()
            for offer in download.offers.values():
                offer.chunks.discard(part)
        self.on_progress()

    def _distrust(self, download: DownloadState, donor: Donor, part: Part, refusal: Refusal) -> None:
        if download.want_again_at.get(donor) != math.inf:
            donor.link.refuse(refusal)
        download.offers.pop(donor, None)
        download.want_again_at[donor] = math.inf
        download.take_back(part)
        self._wakeup.set()

    def _on_have(self, donor: Donor, have: Have) -> None:
        download = self.downloads.get(have.artifact)
        if download is None or donor in download.want_again_at:
            return
        offer = download.offers.setdefault(donor, Offer())
        offer.whole = offer.whole or have.whole
        offer.chunks.update(have.chunks if download.arrived is None else filter(download.lacks, have.chunks))
        self._wakeup.set()

    def _on_coming(self, donor: Donor, coming: Coming) -> None:
        if (download := self.downloads.get(coming.artifact)) and donor not in download.want_again_at:
            download.promised_at = trio.current_time()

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
            download = request.download
            self._wakeup.set()
            if not data:  # pruned or damaged since it was offered
                download.offers.pop(donor, None)
                download.want_again_at.setdefault(donor, trio.current_time() + _WANT_AGAIN_S)
                download.take_back(request.part)
                continue
            try:
                with suppress(trio.BrokenResourceError):  # the download is over
                    await download.deliver.send((donor, request.part, data))
            except trio.Cancelled:
                download.take_back(request.part)
                raise

    async def _schedule(self) -> None:
        while True:
            busy = self.downloads or any(donor.requests for donor in self._donors.values())
            await self._wakeup.wait(_TICK_S if busy else math.inf)
            now = trio.current_time()
            for donor in self._donors.values():
                self._note_progress(donor, now)
            for download in self.downloads.values():
                for donor in [donor for donor, at in download.want_again_at.items() if at <= now]:
                    del download.want_again_at[donor]
                    donor.link.post(WantArtifact(artifact=download.ref.id))
            while self._ask_once(now):
                pass

    def _note_progress(self, donor: Donor, now: float) -> None:
        received_bytes = donor.link.bulk_received_bytes
        if received_bytes >= donor.progress_bytes + _PROGRESS_BYTES:
            donor.progress_bytes, donor.progress_at = received_bytes, now
            self.on_progress()
        if donor.requests and now - max(donor.progress_at, donor.requests[0].asked_at) > STALL_S:
            donor.link.close(LinkError("stalled", f"The peer sent no chunk for {STALL_S:g} s."))

    def _ask_once(self, now: float) -> bool:
        """Make one request for the download whose turn it is, of the donor with the shortest queue."""
        if sum(donor.ahead_bytes for donor in self._donors.values()) >= MAX_AHEAD_BYTES:
            return False
        punched = {link.peer_id: donor for link, donor in self._donors.items() if link.control.pipe.punched}
        for download in self.downloads.values():
            usable = download.usable_donors(punched.get(download.prefer or ""), now)
            free = [donor for donor in usable if donor.has_room]
            free.sort(key=lambda donor: (donor.ahead_bytes, donor.link.peer_id != download.prefer))
            for donor in free:
                for part in download.next_parts(donor, now):
                    request = PartRequest(download, part, download.size_bytes(part), now)
                    donor.requests.append(request)
                    donor.ahead_bytes += request.size_bytes
                    donor.link.post(Get(artifact=download.ref.id, chunk=part))
                    download.unasked.pop(part, None)
                    download.asked[part] = now
                    self.downloads.move_to_end(download.ref.id)
                    return True
        return False


async def _flush_meanwhile(download: DownloadState, file: Download) -> None:
    """Let the disk work while chunks arrive, so that little is left for the sync at the end."""
    flushed = 0
    while True:
        await trio.sleep(_TICK_S)
        if (arrived := len(download.arrived or ())) >= flushed + _FLUSH_CHUNKS:
            flushed = arrived
            await trio.to_thread.run_sync(file.flush)


def _read_descriptor(artifact_id: str, data: bytes) -> Descriptor:
    descriptor = Descriptor.decode(data)
    if descriptor.id != artifact_id:
        raise Refusal("bad_descriptor", f"The descriptor of artifact {short(artifact_id)} has another id.")
    return descriptor
