import os
from contextlib import closing

import pytest
import trio

from p2pd.net.transport import tls
from tests.harness import is_proxy_variable
from tests.net.servers import Servers
from tests.net.support import Run


@pytest.fixture(autouse=True)
def _no_real_proxy(monkeypatch):
    for name in filter(is_proxy_variable, list(os.environ)):
        monkeypatch.delenv(name)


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


@pytest.fixture
def servers(tmp_path, monkeypatch):
    """This process trusts their certificates."""
    with closing(Servers(tmp_path)) as made:
        monkeypatch.setenv("SSL_CERT_FILE", str(made.authority_file))
        tls._client_context.cache_clear()
        yield made
    tls._client_context.cache_clear()
