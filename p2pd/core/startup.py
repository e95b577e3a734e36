"""Starting a process quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Modules live for ever, so the collector only wastes time on them: a quarter of a large import's."""
    gc.collect()  # what is frozen is never freed, and a whole model may be garbage by now
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
