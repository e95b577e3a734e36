"""node.toml, as far as a running daemon has taken it up."""

import structlog
from pydantic import ValidationError

from p2pd.core.config import NodeSettings
from p2pd.core.errors import P2pdError
from p2pd.core.home import Home

log = structlog.get_logger()

_NEED_RESTART = ("listen", "announce", "max_peers", "transport", "metrics", "data", "script", "model_source")


class LiveSettings:
    """Owns the settings in force, and what went wrong with the last reload."""

    def __init__(self, home: Home) -> None:
        self.current = home.settings()
        self.warning: str | None = None
        self._home = home

    def restart(self) -> None:
        """Between two runs every setting takes effect. A broken file must not end the daemon there."""
        try:
            self.current, self.warning = self._home.settings(), None
        except P2pdError as error:
            self.warning = f"node.toml was not reloaded. {error}"

    def reload(self) -> bool:
        """If the file is broken, or needs a restart as a whole, nothing changes and it returns False."""
        try:
            old, new = self.current, self._home.settings()
        except P2pdError as error:
            self.warning = f"node.toml was not reloaded. {error}"
            log.error("reload failed", why=str(error))
            return False
        changed = [name for name in NodeSettings.model_fields if getattr(new, name) != getattr(old, name)]
        later = [name for name in changed if name in _NEED_RESTART]
        try:
            self.current = new.replace(**{name: getattr(old, name) for name in later})
        except ValidationError:  # as when `tls_certificate` goes, and the old `listen` still needs it
            why = f"The other changes depend on the new {', '.join(later)}."
            self.warning = f"Restart the daemon to apply node.toml. {why}"
            log.warning("reload failed", why=self.warning)
            return False
        self.warning = f"Restart the daemon to apply the new {', '.join(later)}." if later else None
        log.info("reloaded", changed=changed, needs_restart=later)
        return True
