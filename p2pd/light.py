"""`python -m p2pd.light [PIP'S OPTIONS]`: after `pip install --no-deps`, adds what a relaying node needs.

An extra can only add dependencies, and a plain install must be able to train. So the light one takes two
steps. This runs before any dependency is there, and may import none.
"""

import re
import subprocess
import sys
from importlib import metadata

from p2pd.core.training_packages import DISTRIBUTION, is_for_training


def light_requirements(required: list[str]) -> list[str]:
    plain = (each for each in required if "extra ==" not in each)
    return [each for each in plain if not is_for_training(re.split(r"[^\w.-]", each)[0])]


def main() -> int:
    try:
        wanted = light_requirements(metadata.requires(DISTRIBUTION) or [])
    except metadata.PackageNotFoundError:
        print("error: p2pd is not installed. Run `pip install --no-deps .` first.", file=sys.stderr)
        return 2
    # pip would list what is left out as conflicts.
    pip = [sys.executable, "-m", "pip", "install", "--no-warn-conflicts"]
    return subprocess.call([*pip, *sys.argv[1:], *wanted])


if __name__ == "__main__":
    sys.exit(main())
