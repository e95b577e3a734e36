"""Real text for tests to train on."""

from pathlib import Path
from pydoc_data.topics import topics


def write_text(path: Path, part: int = 0) -> str:
    """One of four disjoint stretches of English."""
    path.write_text("\n".join(topics[name] for name in sorted(topics)[part::4]), "utf-8")
    return str(path)
