"""A node's datasets, and one stream of blocks in which each has its share."""

from collections.abc import Iterable, Iterator, Sequence

from p2pd.core.config import NodeSettings
from p2pd.data.dataset import Dataset
from p2pd.data.examples import Example


def training_sets(node: NodeSettings) -> list[Dataset]:
    return [Dataset(each.path, each.reading(node), node.eval_data) for each in node.datasets]


def held_out_sets(node: NodeSettings) -> list[tuple[Dataset, float | None]]:
    """Each with its share of the mix."""
    if node.eval_data:
        return [(Dataset(node.eval_data, node), None)]
    tables = [(each, each.reading(node)) for each in node.datasets]
    return [(Dataset(each.path, how, evaluating=True), each.share) for each, how in tables if how.eval_split]


def every_dataset(node: NodeSettings) -> list[Dataset]:
    return training_sets(node) + [dataset for dataset, _ in held_out_sets(node)]


class Mix:
    """Owns how much each stream has given. The next block comes from the one that is furthest behind.

    With `shares`, that goes by work, which the reader reports to `count`. Else it goes by `sizes`, in blocks,
    so that all streams end together.
    """

    def __init__(
        self, streams: Sequence[Iterable[list[Example]]], shares: Sequence[float | None], sizes: Sequence[int]
    ) -> None:
        self.blocks_read = [0] * len(streams)
        self.work_read = [0] * len(streams)
        self.sizes = list(sizes)
        self._streams, self._shares = [iter(stream) for stream in streams], shares
        self._latest = 0

    def __iter__(self) -> Iterator[list[Example]]:
        live = list(range(len(self._streams)))
        while live:
            self._latest = min(live, key=self._progress)
            if (block := next(self._streams[self._latest], None)) is None:
                live.remove(self._latest)
                continue
            self.blocks_read[self._latest] += 1
            yield block

    def count(self, work: int) -> None:
        """Of the latest block."""
        self.work_read[self._latest] += work

    def _progress(self, index: int) -> float:
        if share := self._shares[index]:
            return self.work_read[index] / share
        return self.blocks_read[index] / self.sizes[index]
