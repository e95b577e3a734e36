"""`/metrics` and `/health` over HTTP. They are answered on the event loop, so a stuck daemon shows."""

import contextlib
import json
from collections.abc import Callable

import h11
import trio

from p2pd.control.messages import PeersReport
from p2pd.core.errors import UsageError
from p2pd.core.network import Address
from p2pd.daemon.operator import metrics
from p2pd.daemon.operator.status_report import StatusReporter

_MAX_CLIENTS = 16
_TIMEOUT_S = 10.0

Peers = Callable[[], PeersReport]


def _answer(reporter: StatusReporter, peers: Peers, request: h11.Request) -> tuple[int, str, bytes]:
    path = request.target.partition(b"?")[0]
    if request.method not in (b"GET", b"HEAD") or path not in (b"/metrics", b"/health"):
        return 404, "text/plain", b"GET /metrics or /health.\n"
    status = reporter.report()
    if path == b"/metrics":
        return 200, metrics.CONTENT_TYPE, metrics.render(status, peers().peers)
    ok = status.healthy
    body = json.dumps({"ok": ok, "state": status.state, "round": status.round, "warnings": status.warnings})
    return 200 if ok else 503, "application/json", body.encode() + b"\n"


async def _exchange(reporter: StatusReporter, peers: Peers, stream: trio.SocketStream) -> None:
    http = h11.Connection(h11.SERVER)
    while (request := http.next_event()) is h11.NEED_DATA:
        http.receive_data(await stream.receive_some())
    if isinstance(request, h11.Request):
        code, content_type, body = _answer(reporter, peers, request)
        headers = [
            ("Content-Type", content_type),
            ("Content-Length", str(len(body))),
            ("Connection", "close"),
        ]
        head = http.send(h11.Response(status_code=code, headers=headers))
        await stream.send_all(head + (body if request.method != b"HEAD" else b""))


async def serve(
    setting: str,
    reporter: StatusReporter,
    peers: Peers,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    address, clients = Address.parse(setting), trio.CapacityLimiter(_MAX_CLIENTS)

    async def talk(stream: trio.SocketStream) -> None:
        if clients.available_tokens:
            with (
                trio.move_on_after(_TIMEOUT_S),
                contextlib.suppress(h11.ProtocolError, trio.BrokenResourceError),
            ):
                async with clients:
                    await _exchange(reporter, peers, stream)

    try:
        listeners = await trio.open_tcp_listeners(address.port, host=address.host)
    except OSError as error:
        raise UsageError(
            "port_busy",
            f"Cannot serve metrics on {address.host_port}: {error.strerror or error}.",
            "Change `metrics` in node.toml.",
        ) from None
    task_status.started()
    await trio.serve_listeners(talk, listeners)
