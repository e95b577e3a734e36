"""Markdown tables, printed a row at a time."""

from collections.abc import Iterable


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def listed(values: Iterable[float], form: str) -> str:
    return ", ".join(format(value, form) for value in values)
