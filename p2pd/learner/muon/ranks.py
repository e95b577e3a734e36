"""The ranks that share a model, and how they fail together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from p2pd.core.canonical import digest
from p2pd.core.errors import P2pdError, UsageError
from p2pd.learner.muon.weights import mesh_of

# A rank, and the reason, message and remedy of its error.
Fault = tuple[int, str, str, str]


class ModelGroups:
    """Read from the model, never the default group: a plain model may be one rank's private copy."""

    def __init__(self, model: nn.Module) -> None:
        self._groups: list[dist.ProcessGroup] = []
        self._device = torch.device("cpu")
        if (mesh := mesh_of(model)) is not None:
            self._groups += mesh.get_all_groups()
            self._device = torch.device(mesh.device_type)
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                self._groups.append(module.process_group)
                self._device = module.device
        self._groups = [group for group in self._groups if group.size() > 1]

    @contextmanager
    def together(self) -> Iterator[dict[str, Any]]:
        """Run local checks. If they fail on one rank, raise on all, or the others would wait for it forever.

        What the block puts in the dictionary must be equal on all ranks. Success costs one small
        collective for each mesh dimension.
        """
        facts: dict[str, Any] = {}
        fault: Fault | None = None
        try:
            yield facts
        except P2pdError as error:
            if not self._groups:
                raise
            fault = (dist.get_rank(), error.reason, error.message, error.remedy)
        if not self._groups:
            return
        digests = {topic: digest("muon-fact", value) for topic, value in facts.items()}
        mark = int(digest("muon-facts", digests)[:15], 16)
        # The largest of x and of -x are opposites only if every rank has the same x.
        votes = torch.tensor([int(fault is not None), mark, -mark], device=self._device)
        for group in self._groups:
            dist.all_reduce(votes, dist.ReduceOp.MAX, group)
        failed, highest, lowest = votes.tolist()
        if failed:
            rank, reason, message, remedy = min(found for found in self._collect(fault) if found)
            raise UsageError(reason, f"On rank {rank}: {message}", remedy)
        if highest != -lowest:
            views = self._collect(digests)
            topic = next(
                topic for topic in digests if any(view.get(topic) != digests[topic] for view in views)
            )
            raise UsageError(
                "ranks_disagree",
                f"The ranks differ in {topic}.",
                "Give every rank the same model and settings, and make the same calls on each.",
            )

    def _collect(self, value: Any) -> list[Any]:
        values = [value]
        for group in self._groups:
            gathered: list[Any] = [None] * group.size()
            dist.all_gather_object(gathered, values, group)
            values = [item for items in gathered for item in items]
        return values
