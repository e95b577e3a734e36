"""The slow part of a cut or an adopt, in a thread, while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from p2pd.learner.ranks import RankSet


class BackgroundJob:
    """Owns one job at a time, and what takes up its result between two steps. All ranks have it alike."""

    def __init__(self, ranks: RankSet) -> None:
        self._ranks = ranks
        self._job: tuple[Future[Any], Callable[[Any], None]] | None = None

    @property
    def is_open(self) -> bool:
        """It has started, and its result is not taken up yet."""
        return self._job is not None

    def is_at_work(self) -> bool:
        """On any rank. Collective."""
        return self._job is not None and not self._ranks.all(self._job[0].done())

    def start(self, work: Callable[[], Any], take_up: Callable[[Any], None]) -> None:
        thread = ThreadPoolExecutor(1, "exchange")
        self._job = thread.submit(work), take_up
        thread.shutdown(wait=False)

    def finish(self) -> None:
        """Wait for it, if there is one. Collective."""
        job, self._job = self._job, None
        if job:
            result, take_up = job
            take_up(result.result())
