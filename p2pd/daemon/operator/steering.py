"""What an operator can tell a running daemon: pause, resume, reload and leave."""

from collections.abc import Callable

import structlog
import trio

from p2pd.control.messages import Done, Pause, Resume
from p2pd.control.server import ControlConnection
from p2pd.core.config import NodeSettings
from p2pd.core.errors import P2pdError
from p2pd.daemon.learner.session import LearnerLink
from p2pd.daemon.node import Node

log = structlog.get_logger()

LEAVE_S = 30.0
_POLL_S = 0.05
_NEED_RESTART = ("listen", "announce", "max_peers", "transport", "metrics", "data", "script", "model_source")


class Steering:
    def __init__(self, node: Node, link: LearnerLink, set_log_level: Callable[[str], None]) -> None:
        self.warning: str | None = None  # about the last reload
        self._node = node
        self._link = link
        self._set_log_level = set_log_level

    async def pause(self, _request: Pause, _connection: ControlConnection) -> Done:
        if self._node.run is None:
            raise P2pdError("not_ready", "This node has no genesis yet.", "There is nothing to pause.")
        if not self._node.run.machine.paused:
            self._node.run.machine.pause()
            self._node.news.set()
            log.info("paused", why="p2pd pause")
        return Done()

    async def resume(self, _request: Resume, _connection: ControlConnection) -> Done:
        if self._node.run and self._node.run.machine.paused:
            self._node.run.machine.resume()
            self._node.news.set()
            log.info("resumed")
        return Done()

    def reload(self) -> None:
        """Read node.toml again. If it is broken, nothing changes."""
        node, old = self._node, self._node.settings
        try:
            new = node.home.settings()
        except P2pdError as error:
            self.warning = f"node.toml was not reloaded. {error}"
            log.error("reload failed", why=str(error))
            return
        changed = [name for name in NodeSettings.model_fields if getattr(new, name) != getattr(old, name)]
        later = [name for name in changed if name in _NEED_RESTART]
        node.settings = new.replace(**{name: getattr(old, name) for name in later})
        node.network.reconfigure(node.settings)
        self._set_log_level(new.log_level)
        self.warning = f"Restart the daemon to apply the new {', '.join(later)}." if later else None
        log.info("reloaded", changed=changed, needs_restart=later)

    async def leave(self) -> None:
        """Publish the work in hand, and stay until a peer holds it, or for `LEAVE_S` at most."""
        run, session = self._node.run, self._link.session
        if run is None:
            return
        answers, cut_due = self._link.answers, run.machine.pause()
        self._node.news.set()
        with trio.move_on_after(LEAVE_S) as waited:
            while True:
                await trio.sleep(_POLL_S)
                cutting = cut_due and self._link.session is session and self._link.answers == answers
                if self._node.disk.trouble or not (cutting or run.machine.unshared(trio.current_time())):
                    break
        if waited.cancelled_caught:
            log.warning("leaving without handing over the last work", waited_s=LEAVE_S)
