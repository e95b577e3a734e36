"""Train one model together on a few machines, with no coordinator."""

from typing import TYPE_CHECKING, Any

from p2pd.core.errors import P2pdError

if TYPE_CHECKING:
    from p2pd.learner.attach import attach
    from p2pd.learner.callback import TrainerCallback

__version__ = "0.1.0"
__all__ = ["P2pdError", "TrainerCallback", "__version__", "attach"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and the daemon must never do it.
    if name == "attach":
        from p2pd.learner.attach import attach

        return attach
    if name == "TrainerCallback":
        from p2pd.learner.callback import TrainerCallback

        return TrainerCallback
    raise AttributeError(f"module 'p2pd' has no attribute {name!r}")
