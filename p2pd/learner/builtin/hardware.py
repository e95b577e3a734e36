"""Looking at the devices that the ranks have, in order to plan for them."""

import torch

from p2pd.learner import host_memory
from p2pd.learner.builtin.plan import Hardware
from p2pd.learner.ranks import RankSet


def hardware_of(device: torch.device, ranks: RankSet, limit_bytes: int | None = None) -> Hardware:
    """Collective. On a GPU the limit is also enforced, so that the rest stays free for others."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        if limit_bytes:
            torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / total_bytes), device)
    else:
        free_bytes = host_memory.available_bytes()
    frees, bf16s = zip(*ranks.gather((free_bytes, has_bf16(device))), strict=True)
    each = min(frees) // (len(frees) if device.type == "cpu" else 1)
    return Hardware(device.type, len(frees), min(each, limit_bytes or each), all(bf16s))


def has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
