"""Turning bytes into text, which is done only here, and showing values to people."""

import codecs
import io
import json
from collections.abc import Sequence
from typing import IO

# No decoder gives a lone surrogate, so one can stand for bytes that are not text until its line is known.
UNDECODED = "\udfff"
MARK_UNDECODED = "p2pd-mark"
codecs.register_error(MARK_UNDECODED, lambda error: (UNDECODED, getattr(error, "end", 0)))


def as_text(stream: IO[bytes], unmarked: str | None = None) -> io.TextIOWrapper:
    """Every line end becomes a newline. `unmarked` is the encoding of bytes that do not show their own."""
    start = stream.read(4096)
    stream.seek(0)
    encoding: str = json.detect_encoding(start)
    if encoding not in ("utf-8-sig", "utf-16", "utf-32"):
        encoding = unmarked or "utf-8"
        # With no byte-order mark, `json` goes by the first letter alone, which in prose may be any.
        # UTF-16 shows by the zero that is half of every Latin letter.
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) // 16 and min(even, odd) < max(even, odd) / 8:
            encoding = "utf-16-le" if odd > even else "utf-16-be"
    return io.TextIOWrapper(stream, encoding, errors=MARK_UNDECODED)


def printable(text: str, limit: int = 2000) -> str:
    """Spell out control characters, so that a peer's words cannot drive a terminal or forge a line."""
    if len(text) <= limit and text.isprintable():
        return text
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text[:limit])
    return shown if len(text) <= limit and len(shown) <= limit else shown[: limit - 3] + "..."


def short(identifier: str) -> str:
    """Enough of a hash or a peer id to tell it apart. All peer ids start alike, so theirs is the end."""
    return identifier[-8:] if identifier.startswith("12D3Koo") else identifier[:12]


def list_text(items: Sequence[str], shown: int) -> str:
    """As in "a, b and 3 more"."""
    text = ", ".join(items[:shown])
    return f"{text} and {len(items) - shown} more" if len(items) > shown else text


def size_text(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 1000:
            return f"{size_bytes:.0f} {unit}" if unit == "B" else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:.1f} TB"


def loss_text(loss: float | None) -> str | None:
    """A peer's may be any number, and must still fit its column."""
    if loss is None:
        return None
    return f"{loss:.4f}" if abs(loss) < 1e4 else f"{loss:.2g}"


def bar_text(share: float, cells: int = 20) -> str:
    done = round(cells * min(1.0, max(0.0, share)))
    return "\u2588" * done + "\u2591" * (cells - done)


def duration_text(seconds: float) -> str:
    for unit, length_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{round(seconds / length_s, 1):g} {unit}"
    return f"{seconds:.3g} s"
