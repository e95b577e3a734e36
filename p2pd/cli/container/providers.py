"""A rented container's outside address, from the variables that its provider sets. Nobody is asked."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from p2pd.cli.common import warn
from p2pd.cli.container.variables import value_of
from p2pd.core.network import Address


class _Provider(NamedTuple):
    name: str
    mark: str  # set in each of its containers
    host: str
    port: str  # followed by the inner port
    how_to_open: str
    web_proxy: str = ""  # where its HTTPS proxy serves an inner port


_PROVIDERS = (
    _Provider(
        "RunPod",
        "RUNPOD_POD_ID",
        "RUNPOD_PUBLIC_IP",
        "RUNPOD_TCP_PORT_",
        "add {port} to the pod's exposed TCP ports;"
        " or to its HTTP ports, and set P2PD_LISTEN=0.0.0.0:{port}/ws",
        "wss://{mark}-{port}.proxy.runpod.net",
    ),
    _Provider(
        "Vast.ai",
        "VAST_CONTAINERLABEL",
        "PUBLIC_IPADDR",
        "VAST_TCP_PORT_",
        "add `-p {port}:{port}` to the instance's Docker options",
    ),
)


def outside_addresses(listen: Sequence[str], *, warns: bool = True) -> list[str]:
    """Empty if no provider leads to any of these. The node then dials out, so that only warns."""
    inner = [address for address in map(Address.parse, listen) if address.port]
    for provider in _PROVIDERS:
        try:
            outside = [found for each in inner if (found := _outside(provider, each))]
        except ValueError as error:
            problem = f"{error}, so this node can only dial out. Set P2PD_ANNOUNCE to its outside address."
        else:
            if outside:
                return list(dict.fromkeys(map(str, outside)))
            if not (inner and value_of(provider.mark)):
                continue
            problem = (
                f"{provider.name} forwards no port to {inner[0].port}, so this node can only dial out."
                f" For peers to reach it, {provider.how_to_open.format(port=inner[0].port)}."
            )
        if warns:
            warn(problem)
    return []


def _outside(provider: _Provider, inner: Address) -> Address | None:
    """Raises `ValueError` if the provider's variables are there, and make no address."""
    port_variable = f"{provider.port}{inner.port}"
    if port := value_of(port_variable):
        host = value_of(provider.host)
        text = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        outer = _dialable(text, f"{provider.host} and {port_variable} make no address")
        return replace(outer, web=inner.web, path=inner.path)
    # No variable tells whether the proxy serves this port, so a WebSocket in `listen` has to.
    if provider.web_proxy and inner.web == "ws" and (mark := value_of(provider.mark)):
        text = provider.web_proxy.format(mark=mark, port=inner.port)
        return replace(_dialable(text, f"{provider.mark} makes no address"), path=inner.path)
    return None


def _dialable(text: str, complaint: str) -> Address:
    with suppress(ValueError):
        if (address := Address.parse(text)).is_dialable:
            return address
    raise ValueError(complaint)
