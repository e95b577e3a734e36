"""Turning `script` in node.toml into a command."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from p2pd.core.errors import UsageError
from p2pd.core.files import expanded


def script_command(script: Sequence[str], folder: Path) -> list[str]:
    """A Python file runs in p2pd's own Python, and that one's programs, such as torchrun, are found too."""
    name, *arguments = script
    path = folder / expanded(name)
    if path.suffix == ".py" and path.is_file():
        return [sys.executable, "-u", str(path), *arguments]
    places = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    if path.suffix != ".py" and (program := shutil.which(path) or shutil.which(name, path=places)):
        return [str(program), *arguments]
    raise UsageError(
        "bad_script",
        f"The script {path if '/' in name or path.suffix else name} does not exist, or cannot be run.",
        "Start `script` with a Python file or a program.",
    )
