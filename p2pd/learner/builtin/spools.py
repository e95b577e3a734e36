"""Where the learner keeps its copy of each dataset. It imports nothing slow."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from p2pd.core.config import NodeSettings
from p2pd.core.home import Home
from p2pd.data.mixing import held_out_sets, training_sets
from p2pd.data.spool import block_characters, spooling


def spool_files(home: Home, node: NodeSettings) -> list[Path]:
    names = [f"data-{index + 1}.sqlite" if index else "data.sqlite" for index in range(len(node.datasets))]
    return [home.learner_folder / name for name in names]


@contextmanager
def preparing(home: Home, node: NodeSettings, length: int) -> Iterator[None]:
    """Check the start of the node's data, and keep its spools filling meanwhile."""
    for dataset, _ in held_out_sets(node):
        dataset.check()
    files = spool_files(home, node)
    for file in home.learner_folder.glob("data-*.sqlite*"):
        if file.with_suffix(".sqlite") not in files:
            file.unlink()  # of a dataset that the node no longer has
    with ExitStack() as stack:
        for dataset, file in zip(training_sets(node), files, strict=True):
            stack.enter_context(spooling(dataset, file, block_characters(length)))
        yield
