"""Cutting this node's candidates into slices, when a reducer asks."""

from dataclasses import dataclass, field
from functools import partial

from p2pd.core.errors import Refusal
from p2pd.core.holds import Hold
from p2pd.core.records import Candidate, Head
from p2pd.core.stripes import SignedSlicing
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.stripes.courier import Courier
from p2pd.daemon.runtime import Runtime
from p2pd.daemon.signer import Signer
from p2pd.rounds.stripe_messages import SlicingAnswer, SlicingWant, StripeMessage
from p2pd.store.slices import Slicer
from p2pd.store.store import Store

MAX_SLICINGS = 32
KEPT_HEADS = 32  # if no head counts its candidate


@dataclass
class _Sliced:
    candidate: Candidate
    hold: Hold
    askers: dict[str, None] = field(default_factory=dict)  # while it is being cut
    signed: SignedSlicing | None = None
    heads: int = 0


@dataclass
class SliceAuthor:
    """Owns the slices of this node's candidates, and a hold on them until a head has counted those."""

    _runtime: Runtime
    _store: Store
    _disk: DiskHealth
    _slicer: Slicer
    _signer: Signer
    _courier: Courier

    def __post_init__(self) -> None:
        self._sliced: dict[tuple[str, int], _Sliced] = {}

    def hear(self, peer_id: str, want: SlicingWant) -> None:
        sliced = self._sliced.get((want.candidate, want.count))
        if sliced is None and (sliced := self._begin(want)) is not None:
            sliced.askers[peer_id] = None
        elif sliced is None or sliced.signed:
            self._answer(peer_id, SlicingAnswer(want=want, slicing=sliced.signed if sliced else None))
        elif peer_id in sliced.askers:
            self._answer(peer_id, SlicingAnswer(want=want, is_coming=True))
        else:
            sliced.askers[peer_id] = None

    def move_to(self, tip: Head) -> None:
        """Slices that were lost are cut again when they are next asked for."""
        for key, sliced in list(self._sliced.items()):
            if sliced.signed is None:
                continue
            sliced.heads += 1
            is_done = tip.has_counted(sliced.candidate) or sliced.heads > KEPT_HEADS
            if is_done or not all(map(self._store.artifacts.has, sliced.signed.slicing.slices)):
                self._sliced.pop(key).hold.release()

    def _begin(self, want: SlicingWant) -> _Sliced | None:
        signed = self._store.ledger.candidate(want.candidate)
        if signed is None or signed.candidate.author != self._signer.peer_id or not self._make_room():
            return None
        hold = Hold(self._store.artifacts.holds, [signed.candidate.delta])
        sliced = self._sliced[want.candidate, want.count] = _Sliced(signed.candidate, hold)
        self._runtime.spawn(self._cut, want, sliced)
        return sliced

    def _make_room(self) -> bool:
        oldest = next((key for key, sliced in self._sliced.items() if sliced.signed), None)
        if oldest and len(self._sliced) >= MAX_SLICINGS:
            self._sliced.pop(oldest).hold.release()
        return len(self._sliced) < MAX_SLICINGS

    async def _cut(self, want: SlicingWant, sliced: _Sliced) -> None:
        try:
            cut = partial(self._slicer.cut, sliced.candidate, want.count, sliced.hold)
            sliced.signed = self._signer.slicing(await self._runtime.in_thread(cut))
        except (OSError, Refusal) as error:
            self._sliced.pop((want.candidate, want.count)).hold.release()
            if isinstance(error, OSError):
                self._disk.failed(error)
        for peer_id in sliced.askers:
            self._answer(peer_id, SlicingAnswer(want=want, slicing=sliced.signed))

    def _answer(self, peer_id: str, answer: SlicingAnswer) -> None:
        self._courier.reply(peer_id, StripeMessage(answer=answer))
