"""Why a connection failed or ended."""

from p2pd.core.errors import P2pdError, Refusal
from p2pd.net.frames import MAX_STREAMS


class LinkError(P2pdError):
    """A connection could not be made, or is gone. That is routine, and nobody's fault."""


class Rejected(LinkError):
    """The other side turned this node away, and said why."""


def stream_closed() -> LinkError:
    return LinkError("closed", "The peer closed a stream.")


def too_many_streams() -> Refusal:
    return Refusal("too_many_streams", f"More than {MAX_STREAMS} streams are open.")


def past_window() -> Refusal:
    return Refusal("too_large", "A stream was written past its window.")
