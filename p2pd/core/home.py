"""A node's home folder: where it is, and what lies where in it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import ValidationError

from p2pd.core.canonical import Record
from p2pd.core.config import NodeSettings
from p2pd.core.config_reader import check_settings, load_settings, refuse_if_newer
from p2pd.core.errors import UsageError
from p2pd.core.files import expanded
from p2pd.core.keys import Key, PeerId
from p2pd.core.membership import Credential

SERVICE_HOME = Path("/var/lib/p2pd")
_PATH_SETTINGS = ("data", "eval_data", "checkpoint", "tls_certificate", "tls_key")


class Identity(Record):
    """`identity.json`. It is written last, so a home exists exactly when this file does.

    Its version is the whole home's, and is read before anything else in it.
    """

    version: Literal[1] = 1
    owner: PeerId
    founder: bool = False  # a copy of the owner's key must not let a second node make a rival genesis
    credential: Credential

    @property
    def run(self) -> str:
        """The one that its invite names. The members may have gone on to others since."""
        return self.credential.grant.run

    @property
    def peer_id(self) -> str:
        return self.credential.peer_id


@dataclass(unsafe_hash=True)
class Home:
    """The places of one node's files, and reading those that say who it is."""

    path: Path
    run: str | None = None  # whose history a `Store` opens, by number or name; by default the present run's

    def __post_init__(self) -> None:
        self.identity_file = self.path / "identity.json"
        self.settings_file = self.path / "node.toml"
        self.node_key_file = self.path / "node.key"
        self.owner_key_file = self.path / "owner.key"
        self.ledger_file = self.path / "ledger.sqlite"
        self.lock_file = self.path / "daemon.lock"
        self.changing_file = self.path / "changing.lock"  # locked while the daemon goes on to another run
        self.runs_folder = self.path / "runs"  # the ledgers of earlier runs
        self.socket_file = self.path / "control.sock"
        self.store_folder = self.path / "store"
        # Where the daemon and the learner leave tensors for each other. Emptied when the daemon starts.
        self.handover_folder = self.path / "handover"
        self.learner_folder = self.path / "learner"  # the built-in learner's own state

    @classmethod
    def locate(cls, given: str | os.PathLike[str] | None = None) -> Self:
        if chosen := given or os.environ.get("P2PD_HOME"):
            return cls(expanded(chosen).absolute())
        own = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "p2pd"
        return cls(SERVICE_HOME if SERVICE_HOME.exists() and not own.exists() else own)

    def at_run(self, run: str | None) -> Self:
        return type(self)(self.path, run)

    def identity(self) -> Identity:
        try:
            return Identity.model_validate_json(self.identity_file.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise UsageError(
                "no_home",
                f"{self.path} is not a p2pd home.",
                "Found a run with `p2pd init`, join one with `p2pd join`, or name another with --home.",
            ) from None
        except PermissionError:
            raise UsageError(
                "home_unreadable", f"You may not read {self.path}.", "Run as its user, or join its group."
            ) from None
        except ValidationError as error:
            refuse_if_newer(error, str(self.path))
            raise UsageError(
                "home_damaged", f"{self.identity_file} is damaged.", "Restore it from a backup."
            ) from None

    def settings(self) -> NodeSettings:
        """With absolute paths."""
        settings = load_settings(self.settings_file, NodeSettings)
        table = settings.model_dump()
        for name in _PATH_SETTINGS:
            if isinstance(table.get(name), str):
                table[name] = self._absolute(table[name])
        if isinstance(settings.data, tuple):
            table["data"] = [each | {"path": self._absolute(each["path"])} for each in table["data"]]
        if settings.chat_template and Path(template := self._absolute(settings.chat_template)).exists():
            table["chat_template"] = template  # else it is a hub id, or a template's name
        # Only now does it show if two paths are one.
        return check_settings(table, NodeSettings, str(self.settings_file))

    def _absolute(self, path: str) -> str:
        return str(self.path / expanded(path))

    def follows(self) -> bool:
        """Whether the node goes on to queued runs by itself."""
        return self.identity().founder or bool(self.settings().follow)

    def node_key(self) -> Key:
        key = Key.load(self.node_key_file)
        if key.public != self.identity().peer_id:
            raise UsageError(
                "key_damaged", f"{self.node_key_file} is another node's key.", "Restore this one's."
            )
        return key

    def owner_key(self, path: Path | None = None) -> Key:
        owner = self.identity().owner
        path = path or self.owner_key_file
        if not path.exists():
            raise UsageError(
                "not_the_owner",
                f"This needs the owner's key, and there is none at {path}.",
                "Run it on the node that founded the run, or name the key with --owner-key.",
            )
        key = Key.load(path)
        if key.public != owner:
            raise UsageError("not_the_owner", f"{path} is not this run's owner key.", "Name the right one.")
        return key
