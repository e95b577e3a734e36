"""English text in three parts: for the base of the fine-tune, for training, and held out."""

import ast
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from blake3 import blake3
from torch import Tensor

VOCABULARY = 96
LENGTH = 32  # tokens in a row
_HELD_OUT_EVERY = 12  # paragraphs
_REPEAT_WORDS = 6
_MIN_ROWS = 32
# Not in every installation, or no prose.
_SKIPPED = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idlelib",
    "lib2to3",
    "turtledemo",
    "encodings",
}


@dataclass(frozen=True)
class Corpus:
    """Rows of `LENGTH + 1` tokens, one for each byte, in the order of the text."""

    base: Tensor
    train: Tensor
    held_out: Tensor
    id: str
    texts: tuple[str, str]  # for training and held out, for a model with its own tokenizer

    @classmethod
    def of(cls, text: str) -> "Corpus":
        """The first fifth is for the base. Paragraphs are divided by blank lines."""
        paragraphs = list(dict.fromkeys(_paragraphs([text])))
        split = len(paragraphs) // 5
        base, rest = paragraphs[:split], paragraphs[split:]
        train = [each for index, each in enumerate(rest) if index % _HELD_OUT_EVERY]
        parts = [
            " ".join(part).encode() for part in (base, train, _unseen(rest[::_HELD_OUT_EVERY], base + train))
        ]
        if min(map(len, parts)) < _MIN_ROWS * (LENGTH + 1):
            raise ValueError("it needs more distinct paragraphs, with blank lines between them")
        tokens = torch.zeros(256, dtype=torch.long)
        for token, (byte, _) in enumerate(Counter(parts[1]).most_common(VOCABULARY - 1), 1):
            tokens[byte] = token
        rows = [tokens[torch.tensor(list(part))].unfold(0, LENGTH + 1, LENGTH) for part in parts]
        id_ = blake3(b"\0".join(parts)).hexdigest()[:16]
        return cls(rows[0], rows[1], rows[2], id_, (parts[1].decode(), parts[2].decode()))


def python_text() -> str:
    """The prose of Python's language reference, and then of its library's docstrings."""
    from pydoc_data.topics import topics

    return "\n\n".join(filter(_is_prose, _paragraphs([*topics.values(), *_docstrings()])))


def _docstrings() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    tops = [path for path in sorted(library.iterdir()) if path.name not in _SKIPPED]
    for file in (file for top in tops for file in (sorted(top.rglob("*.py")) if top.is_dir() else [top])):
        if file.suffix == ".py" and _SKIPPED.isdisjoint(file.relative_to(library).parts):
            yield from _documented(ast.parse(file.read_bytes()))


def _documented(node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    yield ast.get_docstring(node) or ""
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _documented(child)


def _paragraphs(texts: Iterable[str]) -> Iterator[str]:
    return (" ".join(words) for text in texts for part in text.split("\n\n") if (words := part.split()))


def _is_prose(paragraph: str) -> bool:
    return ">>>" not in paragraph and sum(c.isalpha() or c == " " for c in paragraph) > 0.88 * len(paragraph)


def _phrases(paragraph: str) -> set[tuple[str, ...]]:
    words = paragraph.lower().split()
    return {tuple(words[at : at + _REPEAT_WORDS]) for at in range(max(1, len(words) - _REPEAT_WORDS + 1))}


def _unseen(paragraphs: list[str], seen: list[str]) -> list[str]:
    """Manuals repeat themselves, and a repeat would reward learning by heart."""
    known = {phrase for paragraph in seen for phrase in _phrases(paragraph)}
    return [paragraph for paragraph in paragraphs if known.isdisjoint(_phrases(paragraph))]
