"""Noticing that a proxy or a web server cuts links. Each cut looks like a peer that stopped."""

from p2pd.core.errors import P2pdError
from p2pd.core.text import duration_text, short
from p2pd.net.link import Link
from p2pd.net.warnings import NetworkWarnings


class CutLinks:
    """Owns what to say about each link that may have been cut, until its peer is met again."""

    def __init__(self, warnings: NetworkWarnings) -> None:
        self._warnings = warnings
        self._suspected: dict[str, tuple[str, str]] = {}  # the peer's instance, and the warning

    def ended(self, link: Link, why: P2pdError, lasted_s: float) -> None:
        pipe = link.control.pipe
        if why.reason != "closed" or not link.dialled or not (pipe.proxy or pipe.remote.web):
            return
        between = [f"the proxy {pipe.proxy}"] if pipe.proxy else []
        between += [f"a server at {pipe.remote.place}"] if pipe.remote.web else []
        self._suspected[link.peer_id] = (
            link.hello.instance,
            f"The link to peer {short(link.peer_id)} was cut after {duration_text(round(lasted_s))} "
            f"while both nodes ran, probably by {' or '.join(between)}. It is up again. "
            "If this repeats, raise that server's time limits.",
        )

    def opened(self, link: Link) -> None:
        instance, text = self._suspected.pop(link.peer_id, (None, ""))
        if instance == link.hello.instance:
            self._warnings.report("cut", "link_cut", text)
