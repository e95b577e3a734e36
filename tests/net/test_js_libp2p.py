"""Both transports against js-libp2p, which shares no code with either. `make test-js` runs this."""

import os
import subprocess
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import trio

from p2pd.core.keys import Key
from p2pd.core.network import Address
from p2pd.net.link import CONTROL_WINDOW_BYTES
from p2pd.net.transport.handshake import Transport
from p2pd.net.transport.sockets import Port
from tests.net.support import LOOPBACK, PATIENCE_S, noise

PACKAGES = os.environ.get("P2PD_JS_LIBP2P")
SCRIPT = Path(__file__).with_name("js_echo.mjs").read_text()
ECHO = "/echo/1"

pytestmark = pytest.mark.skipif(not PACKAGES, reason="needs js-libp2p; `make test-js` installs it")


@pytest.mark.parametrize("stock", [False, True], ids=["fast", "stock"])
@pytest.mark.parametrize("js_dials", [False, True], ids=["dialling", "dialled"])
@pytest.mark.parametrize("web", ["", "/ws"], ids=["tcp", "websocket"])
async def test_many_windows_of_bytes_come_back_unchanged(nursery, stock, js_dials, web):
    key = Key.generate()
    transport = Transport(key, nursery, stock=stock)
    with trio.fail_after(PATIENCE_S), closing(await Port.open(LOOPBACK)) as port:
        host = await nursery.start(
            partial(
                trio.run_process,
                ["node", "--input-type=module", "--eval", SCRIPT],
                cwd=PACKAGES,
                env=os.environ
                | {"WEB": web, "DIAL": f"{port.address}{web}/p2p/{key.public}" if js_dials else ""},
                stdout=subprocess.PIPE,
            )
        )
        address = Address.parse((await host.stdout.receive_some()).decode())
        if js_dials:
            connection = await transport.upgrade(await port.accept(), dialer=False)
            while not await connection.agree(stream := await connection.accept(), [ECHO]):
                pass
        else:
            connection = await transport.dial(address)
            stream = await connection.open(ECHO)
        assert (connection.peer_id, connection.pipe.remote.web) == (address.peer_id, web[1:])
        connection.trust(CONTROL_WINDOW_BYTES)
        await stream.widen(CONTROL_WINDOW_BYTES)
        for seed, size_bytes in enumerate([1, 70_000, *[1 << 20] * 8]):
            await stream.write(data := noise(size_bytes, seed))
            assert await stream.read(size_bytes) == data
