"""Downloading artifacts from whichever neighbours hold them.

A pull wants its artifact from every neighbour, and each answers with what it holds, now or later. Every
donor has one queue of requests, shared by all pulls and answered in order, so a fast donor simply takes more.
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
from p2pd.net.frames import CHUNKS, MAX_WANTS, Coming, Get, Have, Unwant, Want
from p2pd.net.link import BULK_WINDOW_BYTES, Link
from p2pd.net.transfer.download import Donor, Offer, Part, Pull, Request, Transfer
from p2pd.net.transport.connection import Stream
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
        self._pulls: OrderedDict[str, Pull] = OrderedDict()
        self._donors: dict[Link, Donor] = {}
        self._start, self._started = trio.open_memory_channel[Pull](MAX_WANTS)
        self._bell = Wakeup()

    def arrived(self, artifact_id: str) -> list[int] | None:
        """The growing list of chunks in a download in progress."""
        pull = self._pulls.get(artifact_id)
        return pull.arrived if pull else None

    def transfers(self) -> list[Transfer]:
        return [pull.progress() for pull in self._pulls.values()]

    def bytes_at(self, artifact_id: str) -> float:
        pull = self._pulls.get(artifact_id)
        return pull.bytes_at() if pull else -math.inf

    def attach(self, link: Link) -> None:
        donor = self._donors[link] = Donor(link)
        link.note_handlers[Have] = partial(self._on_have, donor)
        link.note_handlers[Coming] = partial(self._on_coming, donor)
        link.bulk_handlers[CHUNKS] = partial(self._receive, donor)
        for artifact_id in self._pulls:
            link.post(Want(artifact=artifact_id))

    def detach(self, link: Link) -> None:
        if donor := self._donors.pop(link, None):
            for pull in self._pulls.values():
                pull.offers.pop(donor, None)
                pull.want_again_at.pop(donor, None)
            for request in donor.requests:
                request.pull.take_back(request.part)
            self._bell.set()

    async def fetch(self, ref: ArtifactRef, patience_s: float, prefer: str | None) -> bool:
        asked_at = trio.current_time()
        await trio.lowlevel.checkpoint()
        while not self._artifacts.has(ref.id):
            pull = self._pulls.get(ref.id) or self._open_pull(ref, prefer)
            if pull is None or pull.ref != ref or pull.scope.cancel_called:
                # Too many pulls, or one for this id that is closing or was given another length.
                if trio.current_time() > asked_at + patience_s:
                    return False
                await trio.sleep(_TICK_S / 10)
            elif not await self._wait(pull, asked_at, patience_s):
                return False
        return True

    def _open_pull(self, ref: ArtifactRef, prefer: str | None) -> Pull | None:
        if len(self._pulls) >= MAX_WANTS:
            return None
        pull = self._pulls[ref.id] = Pull(ref, prefer)
        self._start.send_nowait(pull)
        for link in self._donors:
            link.post(Want(artifact=ref.id))
        self._bell.set()
        return pull

    async def _wait(self, pull: Pull, asked_at: float, patience_s: float) -> bool:
        pull.waiters += 1
        try:
            while not pull.done.is_set():
                deadline = max(asked_at, pull.last_progress_at()) + patience_s
                if deadline <= trio.current_time():
                    return False
                with trio.move_on_at(deadline):
                    await pull.done.wait()
        finally:
            pull.waiters -= 1
            if not pull.waiters:
                pull.scope.cancel()
        if pull.error:
            raise pull.error
        return True

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._schedule)
            async for pull in self._started:
                nursery.start_soon(self._run_pull, pull)

    async def _run_pull(self, pull: Pull) -> None:
        download = None
        try:
            with pull.scope:
                pull.descriptor = await self._get_descriptor(pull)
                download = await trio.to_thread.run_sync(self._artifacts.download, pull.descriptor)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_flush_meanwhile, pull, download)
                    await self._fill(pull, download)
                    nursery.cancel_scope.cancel()
                pull.deliveries.close()
                await trio.to_thread.run_sync(download.finish)
        except* (OSError, P2pdError) as errors:
            pull.error = errors.exceptions[0]
        finally:
            pull.deliveries.close()
            if download:
                download.close()
            del self._pulls[pull.ref.id]
            for link in self._donors:
                link.post(Unwant(artifact=pull.ref.id))
            pull.done.set()
            self.on_arrival()

    async def _get_descriptor(self, pull: Pull) -> Descriptor:
        while True:
            donor, _, data = await pull.deliveries.receive()
            try:
                descriptor = await trio.to_thread.run_sync(_read_descriptor, pull.ref.id, data)
            except Refusal as refusal:
                self._distrust(pull, donor, None, refusal)
                continue
            if descriptor.length != pull.ref.length:
                # The donor is right and the record that gave the length is not, so nobody can supply it.
                pull.offers.clear()
                pull.want_again_at = dict.fromkeys(self._donors.values(), math.inf)
                pull.take_back(None)
                continue
            pull.asked.clear()
            pull.unasked.clear()
            return descriptor

    async def _fill(self, pull: Pull, download: Download) -> None:
        missing = download.missing()
        # Nodes that start at different chunks have something to give each other.
        first = random.randrange(len(missing) or 1)
        pull.unasked = OrderedDict.fromkeys(missing[first:] + missing[:first])
        pull.arrived = [
            index for index in range(len(download.descriptor.chunks)) if index not in pull.unasked
        ]
        for offer in pull.offers.values():
            offer.chunks.intersection_update(missing)
        pull.progress_at = trio.current_time()
        while pull.unasked or pull.asked:
            self.on_arrival()
            self._bell.set()
            donor, part, data = await pull.deliveries.receive()
            if part is None or not (part in pull.asked or part in pull.unasked):
                continue  # another donor was faster
            try:
                await trio.to_thread.run_sync(download.write, part, data)
            except Refusal as refusal:
                self._distrust(pull, donor, part, refusal)
                continue
            pull.asked.pop(part, None)
            pull.unasked.pop(part, None)
            pull.arrived.append(part)
            pull.progress_at = trio.current_time()
            for offer in pull.offers.values():
                offer.chunks.discard(part)
        self.on_arrival()

    def _distrust(self, pull: Pull, donor: Donor, part: Part, refusal: Refusal) -> None:
        if pull.want_again_at.get(donor) != math.inf:
            donor.link.refuse(refusal)
        pull.offers.pop(donor, None)
        pull.want_again_at[donor] = math.inf
        pull.take_back(part)
        self._bell.set()

    def _on_have(self, donor: Donor, have: Have) -> None:
        pull = self._pulls.get(have.artifact)
        if pull is None or donor in pull.want_again_at:
            return
        offer = pull.offers.setdefault(donor, Offer())
        offer.whole |= have.whole
        offer.chunks.update(
            index
            for index in have.chunks
            if pull.arrived is None or index in pull.unasked or index in pull.asked
        )
        self._bell.set()

    def _on_coming(self, donor: Donor, coming: Coming) -> None:
        if (pull := self._pulls.get(coming.artifact)) and donor not in pull.want_again_at:
            pull.promised_at = trio.current_time()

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
            pull = request.pull
            self._bell.set()
            if not data:  # pruned or damaged since it was offered
                pull.offers.pop(donor, None)
                pull.want_again_at.setdefault(donor, trio.current_time() + _WANT_AGAIN_S)
                pull.take_back(request.part)
                continue
            try:
                with suppress(trio.BrokenResourceError):  # the pull is over
                    await pull.deliver.send((donor, request.part, data))
            except trio.Cancelled:
                pull.take_back(request.part)
                raise

    async def _schedule(self) -> None:
        while True:
            busy = self._pulls or any(donor.requests for donor in self._donors.values())
            await self._bell.wait(_TICK_S if busy else math.inf)
            now = trio.current_time()
            for donor in self._donors.values():
                self._note_progress(donor, now)
            for pull in self._pulls.values():
                for donor in [donor for donor, at in pull.want_again_at.items() if at <= now]:
                    del pull.want_again_at[donor]
                    donor.link.post(Want(artifact=pull.ref.id))
            while self._ask_once(now):
                pass

    def _note_progress(self, donor: Donor, now: float) -> None:
        received_bytes = donor.link.bulk_received_bytes
        if received_bytes >= donor.progress_bytes + _PROGRESS_BYTES:
            donor.progress_bytes, donor.progress_at = received_bytes, now
        if donor.requests and now - max(donor.progress_at, donor.requests[0].asked_at) > STALL_S:
            donor.link.close(LinkError("stalled", f"The peer sent no chunk for {STALL_S:g} s."))

    def _ask_once(self, now: float) -> bool:
        """Make one request for the pull whose turn it is, of the donor with the shortest queue."""
        if sum(donor.ahead_bytes for donor in self._donors.values()) >= MAX_AHEAD_BYTES:
            return False
        for pull in self._pulls.values():
            free = [donor for donor in pull.offers if donor.has_room]
            for donor in sorted(free, key=partial(_rank, pull)):
                for part in pull.next_parts(donor, now):
                    request = Request(pull, part, pull.size_bytes(part), now)
                    donor.requests.append(request)
                    donor.ahead_bytes += request.size_bytes
                    donor.link.post(Get(artifact=pull.ref.id, chunk=part))
                    pull.unasked.pop(part, None)
                    pull.asked[part] = now
                    self._pulls.move_to_end(pull.ref.id)
                    return True
        return False


async def _flush_meanwhile(pull: Pull, download: Download) -> None:
    """Let the disk work while chunks arrive, so that little is left for the sync at the end."""
    flushed = 0
    while True:
        await trio.sleep(_TICK_S)
        if (arrived := len(pull.arrived or ())) >= flushed + _FLUSH_CHUNKS:
            flushed = arrived
            await trio.to_thread.run_sync(download.flush)


def _rank(pull: Pull, donor: Donor) -> tuple[int, bool]:
    return donor.ahead_bytes, donor.link.peer_id != pull.prefer


def _read_descriptor(artifact_id: str, data: bytes) -> Descriptor:
    descriptor = Descriptor.decode(data)
    if descriptor.id != artifact_id:
        raise Refusal("bad_descriptor", f"The descriptor of artifact {short(artifact_id)} has another id.")
    return descriptor
