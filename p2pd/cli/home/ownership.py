"""Root working in a home that belongs to another user, as `sudo p2pd join` does in the service's."""

import os
import pwd
import subprocess
from pathlib import Path

from p2pd.core.errors import UsageError
from p2pd.core.files import make_folder_durably
from p2pd.core.home import SERVICE_HOME, Home

_PRIVATE_TO_SERVICES = (Path("/tmp"), Path("/var/tmp"))


def _other_owner(home: Home) -> os.stat_result | None:
    info = home.path.stat()
    return info if os.geteuid() == 0 and info.st_uid != 0 else None


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"#{uid}"


def instance_of(home: Home) -> str | None:
    """The unit that would run this home."""
    prefix, _, instance = home.path.name.partition("-")
    if home.path.parent / prefix != SERVICE_HOME:
        return None
    return f"p2pd@{instance}" if instance else "p2pd"


def make_folder(home: Home) -> None:
    """A new home for the template unit belongs to whoever has the service's."""
    is_new = not home.path.exists()
    make_folder_durably(home.path, mode=0o750)
    if is_new and instance_of(home) and SERVICE_HOME.exists():
        hand_to_owner(Home(SERVICE_HOME), [home.path])


def hand_to_owner(home: Home, paths: list[Path]) -> None:
    """Give what root made to the home's user, readable by its group whatever root's umask."""
    if owner := _other_owner(home):
        for path in paths:
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
            if path.suffix != ".key":
                path.chmod(0o750 if path.is_dir() else 0o640)


def unreadable_warnings(home: Home, paths: list[str]) -> list[str]:
    """Which of these the home's user will not be able to read."""
    if (owner := _other_owner(home)) is None:
        return []
    warnings = []
    name = _user_name(owner.st_uid)
    groups = os.getgrouplist(name, owner.st_gid)
    for path in paths:
        if subprocess.call(["test", "-r", path], user=owner.st_uid, group=owner.st_gid, extra_groups=groups):
            warnings.append(
                f"The daemon runs as {name}, who cannot read {path}. Let that user read it and enter the"
                f" folders above it, or move it and correct {home.settings_file}."
            )
        elif instance_of(home) and any(map(Path(path).is_relative_to, _PRIVATE_TO_SERVICES)):
            warnings.append(
                f"The service has its own /tmp, and will not see {path}."
                f" Move it, and correct {home.settings_file}."
            )
    return warnings


def refuse_to_run_as_root(home: Home) -> None:
    if owner := _other_owner(home):
        name = _user_name(owner.st_uid)
        raise UsageError(
            "wrong_user",
            f"{home.path} belongs to {name}, who could not use what a daemon run by root writes there.",
            f"Start the service, or use `sudo -u '{name}' p2pd run`.",
        )
