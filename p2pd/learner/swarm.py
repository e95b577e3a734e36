"""What `attach` returns: a training loop's handle on the run."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self, SupportsFloat, SupportsIndex

import torch

from p2pd.core.errors import UsageError
from p2pd.learner import script_input
from p2pd.learner.exchanger import Exchanger


@dataclass(frozen=True)
class DataClaim:
    """What a node passed to `claim_data` before its latest candidate, and that candidate's `work`."""

    dataset: str
    passes: int
    taken: int
    work: int


class Swarm:
    """A learner's session with its daemon: the head adopted, and when to cut and adopt again.

    With several ranks, rank 0 hears the daemon and all act alike, so every attribute agrees on all.
    """

    def __init__(self, exchanger: Exchanger) -> None:
        self._exchanger = exchanger
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._leave(failed=failure is not None)

    def close(self) -> None:
        """Leave the run. Work since the last cut is not published."""
        self._leave(failed=False)

    @property
    def finished(self) -> bool:
        """The run has spent its budget, and the model is exactly its last head."""
        return self._exchanger.finished

    @property
    def round(self) -> int:
        """The round of the head that the model last adopted."""
        return self._exchanger.tip.round

    @property
    def head(self) -> str:
        """That head's id."""
        return self._exchanger.tip.head

    @property
    def epoch(self) -> int:
        """How many rollbacks lie before that head."""
        return self._exchanger.tip.epoch

    @property
    def count(self) -> int | None:
        """The round at which the run ends, if it has one."""
        return self._exchanger.orders.count

    @property
    def progress(self) -> float | None:
        """The share of the run's budget that is spent, from 0 to 1, or None if it has none.

        It moves with each step, and alike on fast, slow and late nodes, so a schedule can follow it.
        """
        return self._exchanger.meter.value

    @property
    def learning_rate(self) -> float | None:
        """The peak rate that the owner has set with `p2pd amend`, or None. All nodes change at one head."""
        return self._exchanger.amended_rate

    @property
    def cuts(self) -> int:
        """How many candidates this learner has cut since it attached."""
        return self._exchanger.cuts

    @property
    def resets(self) -> int:
        """How often the model was put back on the tip and the optimizer cleared. Warm up after each."""
        return self._exchanger.resets

    @property
    def peer_id(self) -> str:
        """This node's id. Seed the order of your data with it, so that nodes see different batches."""
        return self._exchanger.link.peer_id

    @property
    def data_claims(self) -> dict[str, DataClaim]:
        """By peer id, the latest claim of each node that has trained lately, this one too."""
        claims = {}
        for peer, claim in self._exchanger.orders.claims.items():
            coverage = claim.coverage
            claims[peer] = DataClaim(coverage.dataset, coverage.passes, int(coverage.taken, 16), claim.work)
        return claims

    def step(self, work: SupportsIndex, loss: SupportsFloat | None = None) -> None:
        """Count `work`, then cut and adopt if they are due. Call it after `optimizer.step()`.

        It waits only while the node is paused or its daemon is away. Raises `DaemonDownError` if it stays so.
        """
        self._require_open()
        amount = script_input.work(work)
        if isinstance(loss, torch.Tensor):
            loss = loss.detach()
        self._exchanger.step(amount, math.nan if loss is None else float(loss))

    def settle(self, *, wait: bool = True) -> None:
        """For a loop that has no more steps to take: publish the work in hand, and end exactly on a head.

        It follows the run until that finishes or nobody trains any more, so all who call it end on one head.
        Without `wait`, it follows only until its own work is merged.
        """
        self._require_open()
        self._exchanger.settle(wait=wait)

    def reset(self) -> None:
        """Drop the work since the last cut, go back to `head` and clear the optimizer's state.

        For a loop that sees its loss turn inf or NaN. Weights that do so are caught at the next cut anyway.
        """
        self._require_open()
        self._exchanger.reset()

    def evaluate(self, measure: Callable[[], SupportsFloat], sample: str | None = None) -> float:
        """Call `measure` with the model exactly at `head`, and record the result as its held-out loss.

        The model is then as it was. With several ranks, the result is the mean of theirs. `sample` names
        the held-out data: when it changes, the node forgets the earlier losses.
        """
        ranks = self._exchanger.link.ranks
        with self.at_head(), torch.no_grad():
            (total,) = ranks.sum(float(measure()))
        loss = total / ranks.size
        self.record_eval_loss(loss, sample)
        return loss

    @contextmanager
    def at_head(self) -> Iterator[None]:
        """Have the model exactly at `head` for a while, and then as it was."""
        self._require_open()
        with self._exchanger.at_head():
            yield

    def record_eval_loss(self, loss: float, sample: str | None = None, *, wins: float | None = None) -> None:
        """Record a loss that was measured `at_head`, and in what share of any pairs the chosen answer won."""
        if math.isfinite(loss):
            self._exchanger.channel.report(script_input.evaluated(self.head, loss, sample, wins))

    def claim_data(self, dataset: str, *, passes: int, taken: int) -> None:
        """Tell the peers, with every later cut, which parts of a dataset are taken after `passes` passes.

        `dataset` is a fingerprint of 16 hexadecimal digits, and bit `n` of `taken` stands for part `n`.
        """
        self._require_open()
        self._exchanger.coverage = script_input.coverage(dataset, passes, taken)

    def record_dataset(self, name: str, work: SupportsIndex) -> None:
        """Say what this node trains on, and how much work one pass over it is. A budget in `epochs` needs it.

        Nodes that give one `name` share a dataset, and it counts once. Peers see only a hash of the name.
        Call it before the first step, and again whenever you have a better figure.
        """
        self._require_open()
        self._exchanger.data = script_input.dataset_size(self._exchanger.link.run, name, work)

    def record_data(
        self,
        *,
        passes: int = 0,
        shared_with: int = 0,
        skipped: int = 0,
        truncated: int = 0,
        empty: int = 0,
        warnings: Sequence[str] = (),
    ) -> None:
        """Set the totals that `p2pd status` shows of this node's data. They stay on the node."""
        self._require_open()
        reading = script_input.reading(passes, shared_with, skipped, truncated, empty, warnings)
        self._exchanger.reporter.reading = reading

    def _leave(self, *, failed: bool) -> None:
        if not self._closed:
            self._closed = True
            self._exchanger.leave(failed=failed)

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError("detached", "This learner has left the run.", "Call `p2pd.attach` again.")
