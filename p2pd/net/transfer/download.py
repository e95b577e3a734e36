"""What a download knows: who offers which chunks, what was asked of whom, and how fast each answers."""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from itertools import chain

import trio

from p2pd.core.descriptor import ArtifactRef, Descriptor
from p2pd.net.frames import MAX_GETS
from p2pd.net.link import BULK_WINDOW_BYTES, PING_INTERVAL_S, Link

MIN_AHEAD_BYTES = 2 << 20
MAX_PROMISED_S = 300.0  # how long neighbours' word can stand in for bytes
SPARE_HUB_S = 10.0  # after this a hub helps, since its line is probably faster than an author's

_FIRST_OFFERS_S = 0.5
_QUIET_S = 3.0
_AHEAD_S = 0.25  # of a donor's rate, beyond its round trip
_OVERDUE_S = 1.0
_UNTRIED_OVERDUE_S = 3.0
_DESCRIPTOR_GUESS_BYTES = 4096

Part = int | None  # a chunk's index, or None for the descriptor


@dataclass(eq=False)
class PartRequest:
    download: "DownloadState"
    part: Part
    size_bytes: int
    asked_at: float


@dataclass(eq=False)
class Donor:
    """Owns the requests that one neighbour has yet to answer, and its measured rate."""

    link: Link
    requests: deque[PartRequest] = field(default_factory=deque)
    ahead_bytes: int = 0
    bytes_per_s: float | None = None
    answered_at: float = -math.inf
    progress_at: float = -math.inf
    progress_bytes: int = 0

    @property
    def is_hub(self) -> bool:
        return self.link.dialled and not self.link.control.pipe.remote.is_private

    @property
    def has_room(self) -> bool:
        needed = (self.bytes_per_s or 0) * (2 * (self.link.rtt_s or 0) + _AHEAD_S)
        limit = min(BULK_WINDOW_BYTES, max(MIN_AHEAD_BYTES, needed))
        return self.ahead_bytes < limit and len(self.requests) < MAX_GETS

    def patience_s(self, size_bytes: int) -> float:
        """How long a request may wait on another donor before this one, if idle, is asked as well."""
        if not self.bytes_per_s:
            return _UNTRIED_OVERDUE_S
        return _OVERDUE_S + 3 * size_bytes / self.bytes_per_s

    def answered(self, size_bytes: int) -> PartRequest:
        request, now = self.requests.popleft(), trio.current_time()
        self.ahead_bytes -= request.size_bytes
        if size_bytes and request.part is not None:
            took_s = max(now - max(request.asked_at, self.answered_at), 1e-6)
            # Average the time and not the rate, or one answer that was already waiting would count for much.
            s_per_byte = took_s / size_bytes
            if self.bytes_per_s:
                s_per_byte = 0.7 / self.bytes_per_s + 0.3 * s_per_byte
            self.bytes_per_s = 1 / s_per_byte
        self.answered_at = now
        return request


@dataclass
class Offer:
    whole: bool = False
    chunks: set[int] = field(default_factory=set)

    def covers(self, part: Part) -> bool:
        return self.whole or part is None or part in self.chunks


@dataclass(frozen=True)
class Transfer:
    ref: ArtifactRef
    kind: str | None  # until the descriptor has come
    received_bytes: int
    donors: int


class DownloadState:
    """Owns one artifact's progress. Each part is unasked, asked or arrived."""

    def __init__(self, ref: ArtifactRef, prefer: str | None) -> None:
        self.ref = ref
        self.prefer = prefer
        self.descriptor: Descriptor | None = None
        self.arrived: list[int] | None = None
        self.unasked: OrderedDict[Part, None] = OrderedDict.fromkeys([None])
        self.asked: dict[Part, float] = {}  # when last
        self.wanted_from: set[Link] = set()
        self.offers: dict[Donor, Offer] = {}
        self.want_again_at: dict[Donor, float] = {}  # infinity for a donor that sent wrong bytes
        self.deliver, self.deliveries = trio.open_memory_channel[tuple[Donor, Part, bytes]](2)
        self.began_at = self.progress_at = trio.current_time()
        self.promised_at = self.held_back_at = -math.inf
        self.waiters = 0
        self.scope = trio.CancelScope()
        self.done = trio.Event()
        self.error: Exception | None = None

    def size_bytes(self, part: Part) -> int:
        if self.descriptor is None or part is None:
            return _DESCRIPTOR_GUESS_BYTES
        return self.descriptor.chunks[part].length

    def progress(self) -> Transfer:
        received_bytes = sum(map(self.size_bytes, self.arrived or ()))
        kind = self.descriptor.kind if self.descriptor else None
        return Transfer(self.ref, kind, received_bytes, len(self.offers))

    def next_parts(self, donor: Donor, now: float) -> list[Part]:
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

    def usable_donors(self, punched: Donor | None, now: float) -> list[Donor]:
        """Those with an offer, less those whose bytes would burden a hub for no gain.

        `punched` is the preferred donor, if a hole was punched to it.
        """

        def is_lively(donor: Donor, *times: float) -> bool:
            return now - max(self.began_at, donor.progress_at, *times) < _QUIET_S

        usable = list(self.offers)
        if any(donor.link.relay for donor in usable):
            # What a relay holds, it need not be sent again in order to pass it on.
            direct = [donor for donor in usable if not donor.link.relay]
            awaits_offers = now < self.began_at + _FIRST_OFFERS_S
            if awaits_offers or any(is_lively(donor, self.promised_at) for donor in direct):
                usable = direct
        # A hole that has closed says nothing, and its link lasts for a while yet.
        answers = punched is not None and punched.link.silent_s < 2 * PING_INTERVAL_S and is_lively(punched)
        if answers and now < self.began_at + SPARE_HUB_S:
            usable = [each for each in usable if not each.is_hub]
        if len(usable) < len(self.offers):
            self.held_back_at = now
        return usable

    def lacks(self, part: Part) -> bool:
        return part in self.unasked or part in self.asked

    def take_back(self, part: Part) -> None:
        if self.asked.pop(part, None) is not None:
            self.unasked[part] = None
            self.unasked.move_to_end(part, last=False)

    def bytes_at(self) -> float:
        """Waiting in line at a donor that is busy sending counts, or a slow link would never finish."""
        useful = (donor for donor, offer in self.offers.items() if offer.whole or offer.chunks)
        return max((donor.progress_at for donor in useful), default=-math.inf)

    def last_progress_at(self) -> float:
        if not self.unasked and not self.asked:
            return trio.current_time()  # only this node's disk is left to wait for
        own_at = max(self.progress_at, self.bytes_at())
        # A hub can pass a chunk on only when it has all of it, and meanwhile says that it is coming.
        return max(own_at, min(max(self.promised_at, self.held_back_at), own_at + MAX_PROMISED_S))
