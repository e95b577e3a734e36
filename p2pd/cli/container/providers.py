"""A rented container's outside address, from the variables that its provider sets. Nobody is asked."""

from collections.abc import Sequence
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


_PROVIDERS = (
    _Provider(
        "RunPod",
        "RUNPOD_POD_ID",
        "RUNPOD_PUBLIC_IP",
        "RUNPOD_TCP_PORT_",
        "add {port} to the pod's exposed TCP ports",
    ),
    _Provider(
        "Vast.ai",
        "VAST_CONTAINERLABEL",
        "PUBLIC_IPADDR",
        "VAST_TCP_PORT_",
        "add `-p {port}:{port}` to the instance's Docker options",
    ),
)


def outside_addresses(listen: Sequence[str]) -> list[str]:
    """Empty if no provider forwards a port to any of these. The node then dials out, so that only warns."""
    inner = [address for address in map(Address.parse, listen) if address.port]
    for provider in _PROVIDERS:
        forwarded = [address for address in inner if value_of(f"{provider.port}{address.port}")]
        if forwarded:
            return list(dict.fromkeys(filter(None, (_outside(provider, each) for each in forwarded))))
        if inner and value_of(provider.mark):
            port = inner[0].port
            warn(
                f"{provider.name} forwards no port to {port}, so this node can only dial out."
                f" For peers to reach it, {provider.how_to_open.format(port=port)}."
            )
    return []


def _outside(provider: _Provider, inner: Address) -> str | None:
    port_variable = f"{provider.port}{inner.port}"
    host = value_of(provider.host)
    try:
        outer = Address.parse(f"{f'[{host}]' if ':' in host else host}:{value_of(port_variable)}")
    except ValueError:
        outer = None
    if outer is None or not outer.is_dialable:
        warn(
            f"{provider.host} and {port_variable} make no address, so this node can only dial out."
            " Set P2PD_ANNOUNCE to its outside address."
        )
        return None
    return str(replace(inner, family=outer.family, host=outer.host, port=outer.port))
