import pytest
import trio

from tests.net.support import Run


@pytest.fixture
async def run(tmp_path):
    """A fresh run. Its nodes are stopped when the test ends."""
    stores = []
    try:
        async with trio.open_nursery() as nursery:
            yield Run(tmp_path, nursery, stores)
            nursery.cancel_scope.cancel()
    finally:
        for store in stores:
            store.close()
