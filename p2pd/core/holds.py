"""Counted holds, which keep artifacts from being pruned while they are in use."""

import threading
from collections import Counter
from collections.abc import Iterable
from typing import Self

from p2pd.core.descriptor import ArtifactRef


class Holds:
    """Owns the count of holds on each artifact, stored or not. Any thread may call it."""

    def __init__(self) -> None:
        self.condemned: set[str] = set()  # on their way out, so the store says that it lacks them
        self._counts: Counter[str] = Counter()
        self._seen: set[str] = set()  # held at some time since `begin_pruning`
        self._lock = threading.Lock()

    def take(self, refs: Iterable[ArtifactRef]) -> None:
        with self._lock:
            for ref in refs:
                self._counts[ref.id] += 1
                self._seen.add(ref.id)

    def release(self, refs: Iterable[ArtifactRef]) -> None:
        with self._lock:
            for ref in refs:
                self._counts[ref.id] -= 1
                if not self._counts[ref.id]:
                    del self._counts[ref.id]

    def held(self) -> set[str]:
        with self._lock:
            return set(self._counts)

    def begin_pruning(self) -> None:
        """Call it before reading the ledger. A holder may let go after a commit that the read misses."""
        with self._lock:
            self._seen = set(self._counts)

    def condemn(self, artifact_ids: set[str]) -> set[str]:
        """Condemn those that nobody has held since `begin_pruning`. Returns all that await removal."""
        with self._lock:
            self.condemned |= artifact_ids - self._seen
            return set(self.condemned)


class Hold:
    """One holder's artifacts. Take it first, and then ask the store whether it has them."""

    def __init__(self, holds: Holds, refs: Iterable[ArtifactRef] = ()) -> None:
        self._holds = holds
        self._refs: list[ArtifactRef] = []
        self.add(*refs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self._holds.release(self._refs)
        self._refs = []

    def add(self, *refs: ArtifactRef) -> None:
        self._holds.take(refs)
        self._refs += refs
