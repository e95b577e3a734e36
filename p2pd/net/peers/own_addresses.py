"""The addresses at which other machines can reach this one. Commands import it, so it stays light."""

import ipaddress
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import ifaddr

from p2pd.core.canonical import Record
from p2pd.core.errors import P2pdError
from p2pd.core.network import MAX_ADDRESSES, Address, NetworkSettings

LISTENING_FACT = "net.listening"

_NOT_REACHED = ("port_closed", "unreachable", "no_answer", "no_handshake", "wrong_peer_id", "unresolved")


class Listening(Record):
    """Where the daemon last listened. It differs from the setting when that leaves the port to the system."""

    version: Literal[1] = 1
    setting: tuple[str, ...]
    bound: tuple[str, ...]


def dialable(settings: NetworkSettings, bound: Iterable[str]) -> list[Address]:
    """What is announced, or else the bound addresses with wildcards spelled out, the widest reach first."""
    if settings.announce:
        return [Address.parse(text) for text in settings.announce]
    found: list[Address] = []
    for address in map(Address.parse, bound):
        hosts = _interface_hosts(address.family) if address.is_wildcard else [address.host]
        found += [replace(address, host=host) for host in hosts if address.port]
    found.sort(key=lambda address: (address.is_loopback, not is_public(address)))
    return list(dict.fromkeys(found))[:MAX_ADDRESSES]


def last_known(settings: NetworkSettings, listening: Listening | None) -> list[Address]:
    """The best guess without asking the daemon."""
    unchanged = listening is not None and listening.setting == settings.listen
    return dialable(settings, listening.bound if listening and unchanged else settings.listen)


def is_public(address: Address) -> bool:
    return not (address.is_loopback or address.is_private)


def remedy_for(address: Address, error: P2pdError) -> str:
    """For a failed dial. A token often names addresses that mean something only where it was made."""
    if is_public(address) or error.reason not in _NOT_REACHED:
        return error.remedy
    reach = "on its own machine" if address.is_loopback else "inside its own network"
    return (
        f"{error.remedy} That address works only {reach}. From elsewhere that node needs `announce`, "
        "or both need a reachable peer in `bootstrap`."
    )


def own_hosts() -> list[str]:
    """Every IP address that this machine has now."""
    entries = (entry.ip for adapter in ifaddr.get_adapters() for entry in adapter.ips)
    return [str(ipaddress.ip_address(ip if isinstance(ip, str) else ip[0])) for ip in entries]


def _interface_hosts(family: str) -> list[str]:
    every = map(ipaddress.ip_address, own_hosts())
    usable = [host for host in every if f"ip{host.version}" == family and not host.is_link_local]
    outward = [host for host in usable if not host.is_loopback]
    return [str(host) for host in outward or usable]
