"""Keeping every adopted head safe from a power cut, without syncing its weights each round.

Candidates are synced, so they are a log: the tip is safe while some ancestor, the *checkpoint*, and all
candidates since are durable. Every method blocks.
"""

import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.holds import Hold
from p2pd.core.records import SignedHead
from p2pd.store.artifacts import Artifacts
from p2pd.store.ledger import Ledger
from p2pd.store.merging import Merger
from p2pd.store.replay import merged_from, replay_line

MAX_REPLAY_S = 30.0  # at a merge's usual speed. A cold start reads from the disk too.
MAX_LOG_CHECKPOINTS = 5  # so checkpoints add a fifth to what the log writes
MAX_LOG_ROUNDS = 256


class _Step(NamedTuple):
    head_id: str
    refs: Sequence[ArtifactRef]  # the checkpoint's own artifacts, or what a later head was merged from


def _steps(line: Sequence[SignedHead]) -> list[_Step]:
    first = [_Step(signed.head.id, signed.head.artifacts) for signed in line[:1]]
    return first + [_Step(signed.head.id, merged_from(signed)) for signed in line[1:]]


def _refs(steps: Iterable[_Step]) -> list[ArtifactRef]:
    return [ref for step in steps for ref in step.refs]


def keep_weights(artifacts: Artifacts, ledger: Ledger, weights: ArtifactRef) -> bool:
    """Make some head's weights durable, by replay if need be. Returns False if there is no way."""
    with Hold(artifacts.holds, [weights]), suppress(Refusal, FileNotFoundError):
        if not artifacts.has(weights.id) and (signed := ledger.head_with(weights.id)):
            for made, drafts in Merger(artifacts, ledger).replay(replay_line(ledger, signed, artifacts.has)):
                if made is signed:
                    artifacts.add(*next(iter(drafts.items())))
        return artifacts.make_durable(weights.id)
    return False


class Checkpoints:
    """Owns the commit of each tip, the log that leads to it, and a hold on that log."""

    def __init__(self, artifacts: Artifacts, ledger: Ledger, merger: Merger) -> None:
        self.spare: list[ArtifactRef] = []  # the log before this one, in case the checkpoint is damaged
        self._artifacts = artifacts
        self._ledger = ledger
        self._merger = merger
        self._log: list[_Step] = []  # from the checkpoint to the tip; empty while the tip is not safe
        self._lock = threading.Lock()

    def restore(self) -> int:
        """Before anything else runs: replay the tip, or as far towards it as sound files allow.

        Returns how many rounds that took. Where nothing can be replayed, the tip is left to be fetched.
        """
        is_sound = cache(self._artifacts.check)
        unsynced, checkpoint = self._since_checkpoint()
        if checkpoint and not unsynced:
            self._hold(_steps([checkpoint]))
            return 0
        for signed in (*unsynced, *([checkpoint] if checkpoint else [])):
            with suppress(Refusal):
                if line := replay_line(self._ledger, signed, is_sound):
                    self._replay(line)
                    if signed is not unsynced[0]:
                        self._ledger.adopt(signed)
                    self._hold(_steps(line))
                    return len(line) - 1
        return 0

    def adopt(
        self, signed: SignedHead, ancestors: tuple[SignedHead, ...], displaced: tuple[str, ...]
    ) -> None:
        """Commit a new tip, whose artifacts the caller holds."""
        near = {each.head.parent for each in (signed, *ancestors)}
        for branch in filter(None, map(self._ledger.head, displaced)):
            if branch.head.parent not in near:  # a shorter fork lives on in its candidates
                self._sync(branch)
        with self._lock, Hold(self._artifacts.holds, merged_from(signed)):
            log = self._log_to(signed)
            self._ledger.adopt(signed, ancestors, displaced)
            self._hold(log)

    def maintain(
        self, *, is_last: bool = False, frees_room: bool = False, is_over_budget: bool = False
    ) -> None:
        """Make a checkpoint if one is due. With `is_last`, no further head is expected."""
        for signed in self._ledger.pinned():
            keep_weights(self._artifacts, self._ledger, signed.head.weights)
        if (tip := self._ledger.tip()) is None:
            return
        if is_last and (parent := self._ledger.head(tip.signed.head.parent)):
            self._sync(parent)  # work that comes late goes into the last head, which is then made anew
        if self._is_due(1 if is_over_budget else MAX_LOG_CHECKPOINTS) or (
            (is_last or frees_room) and len(self._log) > 1
        ):
            self._checkpoint(tip.signed)

    def _is_due(self, max_log_checkpoints: int) -> bool:
        log, durable = self._log, self._artifacts.lengths()
        if not log or any(ref.id not in durable for ref in _refs(log)):
            return True
        checkpoint_bytes, log_bytes = (sum(ref.length for ref in _refs(part)) for part in (log[:1], log[1:]))
        rounds = len(log) - 1
        is_long = rounds >= MAX_LOG_ROUNDS or (rounds + 1) * self._merger.merge_s > MAX_REPLAY_S
        return rounds > 0 and (is_long or log_bytes > max_log_checkpoints * checkpoint_bytes)

    def _checkpoint(self, signed: SignedHead) -> None:
        """Rounds go on meanwhile."""
        with Hold(self._artifacts.holds, signed.head.artifacts):
            if not self._sync(signed):
                return
            if best := self._ledger.best():  # the old log may be the only way to it
                keep_weights(self._artifacts, self._ledger, best.signed.head.weights)
            with self._lock:
                ids, tip = [step.head_id for step in self._log], self._ledger.tip()
                if signed.head.id in ids:
                    after = ids.index(signed.head.id) + 1
                    self.spare = _refs(self._log[:after])
                    self._hold(_steps([signed]) + self._log[after:])
                elif tip and tip.signed.head.id == signed.head.id:
                    self._hold(_steps([signed]))

    def _log_to(self, signed: SignedHead) -> list[_Step]:
        """The present log with this head at its end. If there is no such log, the head is synced instead."""
        ids, is_durable = [step.head_id for step in self._log], self._artifacts.is_durable
        is_synced = all(is_durable(ref.id) for ref in signed.head.artifacts)
        if not is_synced and signed.head.parent in ids and all(is_durable(r.id) for r in merged_from(signed)):
            parent = self._ledger.head(signed.head.parent)
            if parent and parent.head.epoch == signed.head.epoch:
                return [
                    *self._log[: ids.index(parent.head.id) + 1],
                    _Step(signed.head.id, merged_from(signed)),
                ]
        return _steps([signed]) if self._sync(signed) else []

    def _sync(self, signed: SignedHead) -> bool:
        with Hold(self._artifacts.holds, signed.head.artifacts), suppress(FileNotFoundError):
            return all(self._artifacts.make_durable(ref.id) for ref in signed.head.artifacts)
        return False

    def _hold(self, log: list[_Step]) -> None:
        self._artifacts.holds.take(_refs(log))
        self._artifacts.holds.release(_refs(self._log))
        self._log = log

    def _since_checkpoint(self) -> tuple[list[SignedHead], SignedHead | None]:
        """The tip and its ancestors that are not durable, newest first; and the first one that is."""
        unsynced, tip = list[SignedHead](), self._ledger.tip()
        signed = tip.signed if tip else None
        while signed and not all(self._artifacts.is_durable(ref.id) for ref in signed.head.artifacts):
            unsynced.append(signed)
            parent = self._ledger.head(signed.head.parent)
            if parent is None or parent.head.epoch != signed.head.epoch or len(unsynced) > 2 * MAX_LOG_ROUNDS:
                return unsynced, None
            signed = parent
        return unsynced, signed

    def _replay(self, line: Sequence[SignedHead]) -> None:
        """Keeps the last head, its parent, and the weights of those that the user wants kept."""
        best = self._ledger.best()
        wanted = {ref.id for signed in line[-2:] for ref in signed.head.artifacts}
        wanted |= {
            signed.head.weights.id for signed in (*self._ledger.pinned(), *([best.signed] if best else []))
        }
        for _, drafts in self._merger.replay(line):
            for path, descriptor in drafts.items():
                if descriptor.id in wanted:
                    self._artifacts.add(path, descriptor)
