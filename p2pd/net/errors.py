"""Why a connection failed or ended."""

from p2pd.core.errors import P2pdError


class LinkError(P2pdError):
    """A connection could not be made, or is gone. That is routine, and nobody's fault."""


class Rejected(LinkError):
    """The other side turned this node away, and said why."""
