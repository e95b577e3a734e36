"""Train one model together on a few machines, with no coordinator.

The public API is the names here, `p2pd.weights` and `p2pd.adapters`. Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from p2pd.core.errors import DaemonDownError, P2pdError, UsageError

if TYPE_CHECKING:
    from p2pd.control.client import Client
    from p2pd.learner.attach import attach
    from p2pd.learner.callback import TrainerCallback
    from p2pd.learner.muon import ShardedMuon
    from p2pd.learner.swarm import Swarm

__version__ = "0.2.0"
__all__ = [
    "Client",
    "DaemonDownError",
    "P2pdError",
    "ShardedMuon",
    "Swarm",
    "TrainerCallback",
    "UsageError",
    "__version__",
    "attach",
]

# Importing torch takes seconds, and the daemon must never do it.
_LAZY = {
    "Client": "control.client",
    "ShardedMuon": "learner.muon",
    "Swarm": "learner.swarm",
    "TrainerCallback": "learner.callback",
    "attach": "learner.attach",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'p2pd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"p2pd.{_LAZY[name]}"), name)
