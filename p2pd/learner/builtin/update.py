"""From a step's gradients to new weights: scaling, clipping, and skipping what is not finite."""

import logging
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from p2pd.learner.ranks import RankSet

_FIRST_SCALE = 2.0**14
_LARGEST_SCALE = 2.0**16
_STEPS_TO_GROW = 1000
_BUCKET_VALUES = 1 << 26

log = logging.getLogger("p2pd")


class LossScale:
    """Owns the factor that lifts small gradients into float16's range. Other precisions need none.

    torch's GradScaler is of no use here, since it hides whether a step was skipped.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._is_needed = dtype == torch.float16
        self.value = _FIRST_SCALE if self._is_needed else 1.0
        self._good_steps = 0
        self._last_good = self.value
        self._was_blameless = False

    def note(self, used: float, *, finite: bool) -> None:
        self._good_steps = self._good_steps + 1 if finite else 0
        if finite and self._was_blameless:
            # Growing back from 1 would take thousands of steps, in which small gradients vanish.
            self.value = self._last_good
        elif finite:
            self._last_good = used
        self._was_blameless = not finite and used == 1  # so it was the weights, which a reset mends
        if not finite and used > 1:
            self.value = min(self.value, used / 2)
            log.warning("A step overflowed float16, and was skipped. The loss scale is now %d.", self.value)
        elif self._is_needed and self._good_steps >= _STEPS_TO_GROW:
            self.value, self._good_steps = min(2 * self.value, _LARGEST_SCALE), 0


class Outcome:
    """A step's loss and gradient norm, on their way to the host. Only `loss` waits for them."""

    def __init__(self, loss: Tensor, norm: Tensor, scale: float) -> None:
        self.scale = scale
        self.is_noted = False
        self._values = torch.stack([loss.float(), norm.float()]).to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None

    def loss(self) -> float | None:
        """None if the gradient was not finite."""
        if self._arrived:
            self._arrived.synchronize()
        loss, norm = self._values.tolist()
        return loss if math.isfinite(norm) else None


def average_gradients(parameters: Sequence[nn.Parameter], ranks: RankSet) -> None:
    """Over ranks that each hold the whole model. Collective.

    DDP would have them make equally many passes, so that none could step down or unpack by itself.
    """
    users = ranks.sum(*(parameter.grad is not None for parameter in parameters))
    buckets: list[list[Tensor]] = []
    room = 0
    for parameter, used in zip(parameters, users, strict=True):
        if not used:
            continue
        if parameter.grad is None:  # as of an expert that this rank's tokens did not reach
            parameter.grad = torch.zeros_like(parameter)
        if parameter.numel() > room:
            buckets.append([])
            room = _BUCKET_VALUES
        buckets[-1].append(parameter.grad)
        room -= parameter.numel()
    for bucket in buckets:
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        dist.all_reduce(flat)
        parts = torch.split(flat.div_(dist.get_world_size()), [gradient.numel() for gradient in bucket])
        averages = [part.view_as(gradient) for part, gradient in zip(parts, bucket, strict=True)]
        torch._foreach_copy_(bucket, averages)
