"""Which examples `eval_split` holds out: those whose draw lies below a bound."""

from collections.abc import Iterable

from p2pd.core.canonical import digest
from p2pd.data.examples import Example
from p2pd.data.files import bad_data

_DRAWS = 1 << 32


def draw_of(example: Example) -> int:
    """By its prompt alone: so on every node alike, and the same for every other answer to that prompt."""
    prompt = example.prompt
    return int(digest("split", prompt if any(prompt) else example.identity)[:8], 16)


def split_bound(examples: Iterable[Example], share: float, pattern: str) -> float:
    """That share of all draws, unless it leaves one side empty. That side then gets the nearest prompt.

    It reads only until it has met an example of each side.
    """
    bound = share * _DRAWS
    lowest, highest = _DRAWS, -1
    for example in examples:
        draw = draw_of(example)
        lowest, highest = min(lowest, draw), max(highest, draw)
        if lowest < bound <= highest:
            return bound
    if lowest == highest:
        raise bad_data(
            f"{pattern} has only one prompt or text, so `eval_split` cannot split it.",
            "Add more, leave the split out, or name a file as `eval_data` instead.",
        )
    return lowest + 1 if bound <= lowest else highest
