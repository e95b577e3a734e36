"""The recent heads that a node has heard of, and its verdict on each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from p2pd.core.errors import Refusal
from p2pd.core.recipe import step_inputs
from p2pd.core.records import Head, SignedHead
from p2pd.rounds.ranking import punctual
from p2pd.rounds.validity import Validator
from p2pd.rounds.weighing import LOOKBACK, Context

SUFFIX = 12  # heads that a node asks for at once, and keeps under its tip
MAX_REPLAY = 64
MAX_KNOWN = 2 * MAX_REPLAY + SUFFIX


@dataclass
class HeadEntry:
    """A head, and how far this node has got with it."""

    signed: SignedHead
    head: Head
    held: bool = False  # its artifacts are in the store
    valid: bool = False  # as far as records can tell
    refusal: Refusal | None = None  # of this head or an ancestor
    replayable: bool = True  # False once its candidates could not be had
    retry_at: float = float("-inf")

    @cached_property
    def punctual(self) -> set[str]:
        return punctual(self.signed)

    @cached_property
    def smaller_than_candidates(self) -> bool:
        candidates_bytes = sum(ref.length for ref in step_inputs(self.head.stripes, self.signed.candidates))
        return sum(ref.length for ref in self.head.artifacts) < candidates_bytes


class Tree:
    """Owns the last `MAX_KNOWN` heads, on any branch."""

    def __init__(self, validator: Validator) -> None:
        self._validator = validator
        self.known: dict[str, HeadEntry] = {}

    def add(self, signed: SignedHead, in_use: Iterable[str]) -> HeadEntry:
        """The heads `in_use` and their last ancestors never give way to it."""
        head = signed.head
        if head.id not in self.known:
            if len(self.known) >= MAX_KNOWN:
                keep = {known.head.id for id_ in in_use for known in islice(self.line(id_), SUFFIX)}
                del self.known[next(id_ for id_ in self.known if id_ not in keep)]
            self.known[head.id] = HeadEntry(signed, head, valid=self._validator.opens_epoch(head))
        return self.known[head.id]

    def line(self, head_id: str) -> Iterator[HeadEntry]:
        """A head and its known ancestors in its epoch, newest first."""
        while known := self.known.get(head_id):
            yield known
            if self._validator.opens_epoch(known.head):
                return
            head_id = known.head.parent

    def gap(self, head_id: str) -> str | None:
        """The first record that is missing for judging a head, if one is."""
        line = list(islice(self.line(head_id), LOOKBACK + 1))
        if not line:
            return head_id
        if len(line) > LOOKBACK or self._validator.opens_epoch(line[-1].head):
            return None
        return line[-1].head.parent

    def context(self, head_id: str) -> Context:
        """For a child of this head."""
        return Context([known.signed for known in islice(self.line(head_id), LOOKBACK)])

    def unheld(self, head_id: str) -> list[HeadEntry]:
        """A head and its ancestors down to, and without, the first that is held. Newest first."""
        line = []
        for known in self.line(head_id):
            if known.held:
                break
            line.append(known)
        return line

    def judge(self, head_id: str) -> HeadEntry | None:
        """Judge a head and whichever of its ancestors can be. Returns one newly found at fault."""
        culprit, inherited = None, None
        for known in reversed(self.unheld(head_id)):
            known.refusal = known.refusal or inherited
            if not (known.valid or known.refusal or self.gap(known.head.id)):
                try:
                    self._validator.check_head(known.signed, self.context(known.head.parent))
                    known.valid = True
                except Refusal as refusal:
                    known.refusal, culprit = refusal.with_traceback(None), known
            inherited = known.refusal
        return culprit
