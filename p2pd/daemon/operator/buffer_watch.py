"""Telling the operator that this node's buffers are out of line with its peers'."""

from contextlib import suppress
from dataclasses import dataclass

import structlog
import trio

from p2pd.core.errors import Refusal
from p2pd.core.records import Head, SignedHead
from p2pd.core.text import printable
from p2pd.store.pruning_policy import RECENT_ROUNDS
from p2pd.store.store import Store
from p2pd.tensors.buffers import is_far
from p2pd.tensors.exchange import Term, screen_buffers

log = structlog.get_logger()

_POLL_S = 0.5


@dataclass(frozen=True)
class _Finding:
    round: int
    usual: float
    peaks: dict[str, float]  # of the authors that strayed


class BufferWatch:
    """Owns the buffers in which some author strayed. It repeats the merge's screening on each new head.

    The merge cannot report that itself: a node may download a head, and protocol 1 screens nothing.
    """

    def __init__(self, store: Store, peer_id: str) -> None:
        self._store = store
        self._peer_id = peer_id
        self._findings: dict[str, _Finding] = {}  # replaced whole, since a thread makes it
        self._seen: set[str] = set()

    async def run(self, has_genesis: trio.Event) -> None:
        await has_genesis.wait()
        if not any(spec.role == "buffer" for spec in self._store.ledger.run.genesis.exchanged):
            return
        while True:
            warned = self.warnings()
            await trio.to_thread.run_sync(self._catch_up)
            if not warned and (warnings := self.warnings()):
                log.warning("buffers out of line", why=warnings[0])
            await trio.sleep(_POLL_S)

    def warnings(self) -> list[str]:
        own = [(path, found) for path, found in self._findings.items() if self._peer_id in found.peaks]
        if not own:
            return []
        path, found = min(own, key=lambda each: each[0])
        more = f" So are {len(own) - 1} more buffer(s)." if len(own) > 1 else ""
        effect = "The merge leaves such values out."
        if self._store.ledger.run.manifest.version == 1:
            effect = (
                "A run of protocol 1 merges such values, which can spoil the model in eval mode:"
                " `p2pd pause` this node until that is mended."
            )
        return [
            f"This node's buffer `{printable(path, 200)}` is out of line: in round {found.round} it reached"
            f" {found.peaks[self._peer_id]:.3g}, where its peers' reached {found.usual:.3g}.{more}"
            f" Most likely its inputs are scaled or normalised differently. {effect}"
            " Prepare its data as the other nodes do."
        ]

    def _catch_up(self) -> None:
        ledger = self._store.ledger
        tip = ledger.tip()
        if tip is None or tip.signed.head.id in self._seen:
            return
        recent = ledger.ancestry(tip.signed.head.id, RECENT_ROUNDS)
        for signed in reversed(recent):
            if signed.head.id not in self._seen:
                with suppress(OSError, Refusal):  # its inputs are pruned, damaged, or were never here
                    self._examine(signed)
        self._seen = {signed.head.id for signed in recent}

    def _examine(self, signed: SignedHead) -> None:
        head, path_of = signed.head, self._store.artifacts.path
        parent = self._store.ledger.head(head.parent)
        authors = [part.author for part in head.contributions]
        if parent is None or len(set(authors)) < 2:
            return
        if head.stripes:
            self._examine_own(signed, parent.head)
            return
        manifest, genesis = self._store.ledger.run
        deltas = {each.candidate.id: path_of(each.candidate.delta.id) for each in signed.candidates}
        terms = [
            Term((deltas[part.candidates[-1]],), part.weight, author=part.author)
            for part in head.contributions
        ]
        weights, codec = path_of(parent.head.weights.id), manifest.settings.merge.codec
        findings = {}
        for path, verdict in screen_buffers(weights, terms, genesis.exchanged, codec).items():
            old = self._findings.get(path)
            strays = {author: verdict.peaks[i] for i, author in enumerate(authors) if verdict.strays(i)}
            # Once the head itself is spoilt, the sound nodes would look like the strays.
            if old and (is_far(verdict.parent, old.usual) or old.peaks.keys().isdisjoint(authors)):
                findings[path] = old
            elif strays:
                findings[path] = _Finding(head.round, verdict.usual, strays)
        self._findings = findings

    def _examine_own(self, signed: SignedHead, parent: Head) -> None:
        """In a striped round no other candidate is here, so the head stands for the peers' values."""
        own = [each.candidate for each in signed.candidates if each.candidate.author == self._peer_id]
        if not own:
            return
        (manifest, genesis), path_of = self._store.ledger.run, self._store.artifacts.path
        term = Term((path_of(max(own, key=lambda each: each.span).delta.id),), 1.0)
        before, after = (
            screen_buffers(path_of(head.weights.id), [term], genesis.exchanged, manifest.settings.merge.codec)
            for head in (parent, signed.head)
        )
        self._findings = {
            path: _Finding(signed.head.round, now.parent, {self._peer_id: now.peaks[0]})
            for path, now in after.items()
            if is_far(now.peaks[0], now.parent) and is_far(before[path].peaks[0], before[path].parent)
        }
