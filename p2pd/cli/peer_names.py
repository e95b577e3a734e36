"""Which peer a user means by a name, an id or an address."""

from collections.abc import Sequence

from p2pd.control.messages import PeerReport
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.home import Home
from p2pd.core.text import short

_MIN_ID_CHARS = 4


def find_peer(text: str, peers: Sequence[PeerReport], home: Home) -> PeerReport:
    """By its address, its id, the end of that, or its name."""
    end = text.strip().rpartition("/p2p/")[2]

    def fits(peer_id: str) -> bool:
        return len(end) >= _MIN_ID_CHARS and peer_id.endswith(end)

    # A peer chooses its own name, so a name never beats an id.
    matches = [peer for peer in peers if fits(peer.peer_id)] or [peer for peer in peers if peer.name == text]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UsageError("ambiguous_peer", f"`{text}` fits {len(matches)} peers.", "Give the id of one.")
    if fits(home.identity().peer_id):
        raise UsageError("own_peer", "That is this node's own id.", "`p2pd peers` lists the others.")
    linked = ", ".join(short(peer.peer_id) for peer in peers if peer.connected)
    raise P2pdError(
        "not_linked",
        "No connected peer has that id or name. "
        + (f"These are connected: {linked}." if linked else "None is connected."),
        "`p2pd connect PEER` links to any member. If that fails, run `p2pd doctor`.",
    )
