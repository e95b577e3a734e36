"""Getting slices from their authors, and screening them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from p2pd.core.errors import Refusal
from p2pd.core.holds import Hold
from p2pd.core.stripes import SignedSlicing, Slicing
from p2pd.core.wakeup import Wakeup
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.stripes.courier import Courier
from p2pd.daemon.runtime import Runtime
from p2pd.net.network import Network
from p2pd.rounds.stripe_messages import ASKS, SlicingAnswer, SlicingWant, StripeMessage
from p2pd.store.slices import Slicer
from p2pd.store.store import Store

MAX_FETCHES = 256
MAX_PULLS = 1 << 16
KEPT_HEADS = 2  # since a plan last named it
MAX_CUTTING_TIMES = 10  # the patience, for an author that keeps saying that its slicing is coming


@dataclass(eq=False)
class Pull:
    """One slice's way here. It goes on when its round does not wait, so that the next one finds it done."""

    author: str
    want: SlicingWant
    stripe: int
    norm: float
    hold: Hold
    answered: Wakeup
    heard_at: float = 0.0
    is_answered: bool = False
    signed: SignedSlicing | None = None
    took_s: float | None = None  # once it has ended
    is_sound: bool = False
    is_bad: bool = False
    heads: int = 0
    on_end: list[Callable[["Pull"], None]] = field(default_factory=list)


@dataclass
class Pulls:
    """Owns the slices that this node reduces, and a hold on each."""

    _runtime: Runtime
    _store: Store
    _disk: DiskHealth
    _network: Network
    _slicer: Slicer
    _courier: Courier

    def __post_init__(self) -> None:
        self._pulls: dict[tuple[str, int, int, str, float], Pull] = {}
        self._asking: dict[tuple[str, int], list[Pull]] = {}
        self._late: dict[str, set[Pull]] = defaultdict(set)  # by author: on their way since before the tip
        self._fetches = self._runtime.semaphore(MAX_FETCHES)
        self._screening = self._runtime.semaphore(2)

    @property
    def is_full(self) -> bool:
        return len(self._pulls) >= MAX_PULLS

    def get(self, author: str, want: SlicingWant, stripe: int, norm: float, patience_s: float) -> Pull:
        key = want.candidate, want.count, stripe, author, norm
        pull = self._pulls.get(key)
        if pull and self._is_worth_keeping(pull):
            pull.heads = 0
            return pull
        if pull:
            pull.hold.release()
        hold, runtime = Hold(self._store.artifacts.holds), self._runtime
        pull = self._pulls[key] = Pull(author, want, stripe, norm, hold, runtime.wakeup())
        runtime.spawn(self._run, pull, patience_s)
        return pull

    def hear(self, peer_id: str, answer: SlicingAnswer) -> None:
        want, signed = answer.want, answer.slicing
        said = signed and (signed.slicing.author, signed.slicing.candidate, signed.slicing.count)
        for pull in self._asking.get((want.candidate, want.count), ()):
            if pull.author != peer_id or pull.is_answered:
                continue
            pull.heard_at = self._runtime.now()
            if not answer.is_coming:
                pull.is_answered = True
                pull.signed = signed if said == (peer_id, want.candidate, want.count) else None
                pull.answered.set()

    def move_on(self) -> None:
        for key, pull in list(self._pulls.items()):
            pull.heads += 1
            if pull.took_s is not None and pull.heads > KEPT_HEADS:
                self._pulls.pop(key).hold.release()
            elif pull.took_s is None and pull.signed:
                self._late[pull.author].add(pull)

    async def screen(
        self, slicing: Slicing, stripe: int, norm: float, hold: Hold, patience_s: float, *, ask_all: bool
    ) -> bool:
        """False if the slice cannot be had. Raises `Refusal` if its author is at fault."""
        ref = self._slicer.slice_ref(slicing, stripe)
        hold.add(ref)
        try:
            async with self._fetches:
                if not await self._network.fetch(
                    ref, patience_s=patience_s, prefer=slicing.author, ask_all=ask_all
                ):
                    return False
            async with self._screening:
                await self._runtime.in_thread(self._slicer.screen, slicing, stripe, norm)
        except OSError as error:
            self._disk.failed(error)
            return False
        return True

    def _is_worth_keeping(self, pull: Pull) -> bool:
        if pull.is_sound and pull.signed:
            return self._store.artifacts.has(pull.signed.slicing.slices[pull.stripe])
        return pull.took_s is None or pull.is_bad

    async def _run(self, pull: Pull, patience_s: float) -> None:
        began = self._runtime.now()
        if not self._late[pull.author]:  # or pulls would pile up on its line, until none gets through
            await self._ask(pull, patience_s)
        try:
            if signed := pull.signed:
                pull.is_sound = await self.screen(
                    signed.slicing, pull.stripe, pull.norm, pull.hold, patience_s, ask_all=False
                )
        except Refusal:
            pull.is_bad = True
        pull.took_s = self._runtime.now() - began
        self._late[pull.author].discard(pull)
        while pull.on_end:
            pull.on_end.pop()(pull)

    async def _ask(self, pull: Pull, patience_s: float) -> None:
        key, now = (pull.want.candidate, pull.want.count), self._runtime.now
        if not await self._courier.link(pull.author):
            return
        self._asking.setdefault(key, []).append(pull)
        pull.heard_at = now()
        ends_at = now() + MAX_CUTTING_TIMES * patience_s
        while not pull.is_answered and now() < min(ends_at, pull.heard_at + patience_s):
            if not await self._courier.send(pull.author, StripeMessage(want=pull.want)):
                break
            await pull.answered.wait(patience_s / ASKS)
        self._asking[key].remove(pull)
        if not self._asking[key]:
            del self._asking[key]
