"""Adapter records, for any PEFT model. docs/adapters.md describes each call."""

import os

from p2pd.core.home import Home
from p2pd.learner.adapters.leaves import cast_adapters, visit_adapters
from p2pd.learner.adapters.records import AdapterRecord, capture, record_of, reshard, restore
from p2pd.store.store import Store

__all__ = ["AdapterRecord", "capture", "cast_adapters", "of_head", "reshard", "restore", "visit_adapters"]


def of_head(
    head: int | str = "tip", home: str | os.PathLike[str] | None = None, *, run: int | str | None = None
) -> AdapterRecord:
    """The unsharded record of a round, a head's id, "tip" or "best". The daemon may be up or down."""
    with Store(Home.locate(home).at_run(None if run is None else str(run))) as store:
        return record_of(store.head_files(str(head)))
