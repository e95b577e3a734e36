"""Showing values to people."""


def printable(text: str, limit: int = 2000) -> str:
    """Spell out control characters, so that a peer's words cannot drive a terminal or forge a line."""
    if len(text) <= limit and text.isprintable():
        return text
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text[:limit])
    return shown if len(text) <= limit and len(shown) <= limit else shown[: limit - 3] + "..."


def short(identifier: str) -> str:
    """Enough of a hash or a peer id to tell it apart. All peer ids start alike, so theirs is the end."""
    return identifier[-8:] if identifier.startswith("12D3Koo") else identifier[:12]


def size_text(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 1000:
            return f"{size_bytes:.0f} {unit}" if unit == "B" else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:.1f} TB"
