"""Side links: made for a striped round, and kept out of the mesh.

A reducer is linked to every author. If each of those links carried statuses, gossip and wants, its cost would
grow with the square of the swarm. So a side link carries only what is meant for that very peer.
"""

import random
import resource
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from p2pd.net.errors import LinkError
from p2pd.net.frames import Aside
from p2pd.net.link import Link

MAX_SIDE_LINKS = 1280
_OPEN_FILES = 8192  # two for each link, and one for each slice that is being merged


class SideLinks:
    """Owns which links are aside. It takes one back into the mesh whenever that has too few."""

    def __init__(self, links: Mapping[str, Link], mesh_size: int, on_change: Callable[[Link], None]) -> None:
        self._links = links
        self._mesh_size = mesh_size
        self._on_change = on_change
        self._lost: set[str] = set()  # such a link may be what joins the halves of a partition

    def mesh(self) -> list[Link]:
        return [link for link in self._links.values() if not link.aside]

    def attach(self, link: Link) -> None:
        link.note_handlers[Aside] = partial(self._on_note, link)

    def detach(self, link: Link) -> None:
        if not link.aside and len(self._lost) < MAX_SIDE_LINKS:
            self._lost.add(link.peer_id)
        self._fill_mesh()

    def set_aside(self, link: Link) -> None:
        """A link that this node has just made."""
        if link.peer_id in self._lost:
            self._lost.remove(link.peer_id)
        elif not link.aside and len(self.mesh()) > self._mesh_size:
            link.post(Aside(aside=True))
            self._set(link, aside=True)

    def _on_note(self, link: Link, note: Aside) -> None:
        self._set(link, aside=note.aside)
        self._fill_mesh()

    def _set(self, link: Link, *, aside: bool) -> None:
        if link.aside == aside:
            return
        if aside and len(self._links) - len(self.mesh()) >= MAX_SIDE_LINKS:
            link.close(LinkError("full", f"This node has its {MAX_SIDE_LINKS} side links already."))
            return
        _allow_more_files()
        link.aside = aside
        self._on_change(link)

    def _fill_mesh(self) -> None:
        spare = [link for link in self._links.values() if link.aside and link.is_open]
        missing = self._mesh_size - sum(link.is_open for link in self.mesh())
        for link in random.sample(spare, max(0, min(missing, len(spare)))):
            link.post(Aside(aside=False))
            self._set(link, aside=False)


def _allow_more_files() -> None:
    """The usual soft limit of 1,024 would do for about 300 trainers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
