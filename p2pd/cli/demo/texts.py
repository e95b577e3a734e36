"""Sharing one text out among the demo's nodes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from p2pd.core.config import DataSettings
from p2pd.core.errors import UsageError
from p2pd.data.dataset import Dataset
from p2pd.data.examples import Example

MAX_CHARACTERS = 32 << 20  # more than a demo gets through
_BLOCK_CHARACTERS = 1024
_HELD_OUT_EVERY = 10


class Texts(NamedTuple):
    held_out: Path
    shares: dict[str, Path]  # a different file for each name
    all_shares: Path


def _pieces(data: Path | None) -> Iterator[Example]:
    if data is None:
        from pydoc_data.topics import topics

        # Topics repeat one another, and a repeat must not land in the held-out part.
        paragraphs = (
            " ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n")
        )
        prose = dict.fromkeys(p for p in paragraphs if len(p) > 80 and p[0].isupper() and p.endswith("."))
        yield from (Example("text", paragraph) for paragraph in prose)
        return
    for block in Dataset(str(data), DataSettings()).blocks(_BLOCK_CHARACTERS):
        if all(example.kind in ("passage", "ending") for example in block):
            yield Example("text", "".join(example.value for example in block))
        else:
            yield from block


def share_out(data: Path | None, folder: Path, names: list[str]) -> Texts:
    pieces, characters = [], 0
    for piece in _pieces(data):
        pieces.append(piece)
        if (characters := characters + piece.characters) > MAX_CHARACTERS:
            break
    held_out = pieces[::_HELD_OUT_EVERY]
    rest = [piece for index, piece in enumerate(pieces) if index % _HELD_OUT_EVERY]
    if len(rest) < len(names):
        raise UsageError(
            "bad_data", f"{data} is too short to share among {len(names)} nodes.", "Give 10 kB or more."
        )

    def write(name: str, pieces: list[Example]) -> Path:
        path = folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(piece.record) + "\n" for piece in pieces))
        return path

    shares = {name: write(name, rest[at :: len(names)]) for at, name in enumerate(names)}
    return Texts(write("held-out", held_out), shares, write("all", rest))
