"""Which proxy this node has, and which addresses go through it."""

import ipaddress
from contextlib import suppress
from dataclasses import dataclass
from typing import Self
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from p2pd.core.network import Address, NetworkSettings
from p2pd.core.proxy import NO_PROXY, Proxy

SETTING = "`proxy` in node.toml"

_VARIABLES = ("https", "all", "http")


@dataclass(frozen=True)
class ProxyChoice:
    proxy: Proxy | None = None
    origin: str = ""  # the setting or the variable that names it
    exceptions: tuple[str, ...] = ()
    problem: str = ""  # why a variable was passed over

    @classmethod
    def of(cls, settings: NetworkSettings) -> Self:
        exceptions = settings.no_proxy or ()
        if settings.proxy == NO_PROXY:
            return cls()
        if settings.proxy:
            return cls(Proxy.parse(settings.proxy), SETTING, exceptions)
        found, problem = getproxies_environment(), ""
        exceptions += tuple(found.get("no", "").replace(",", " ").split())
        for name in filter(found.get, _VARIABLES):
            try:
                return cls(Proxy.parse(found[name]), f"${name}_proxy", exceptions)
            except ValueError as error:  # it may be meant for other programs, so it stops no node
                problem = problem or f"The proxy in ${name}_proxy is not used: {error}."
        return cls(problem=problem)

    def can_reach(self, address: Address) -> bool:
        return self.proxy is not None and (not address.is_loopback or _is_on_this_machine(self.proxy))

    def ways_to(self, address: Address) -> list[Proxy | None]:
        """In the order to try them. None is a dial without the proxy."""
        if not self.can_reach(address) or self._is_excepted(address):
            return [None]
        if address.is_private:  # most likely a machine in the same room
            return [None, self.proxy]
        # A variable may be there for `pip` alone, and allow no port but 443.
        return [self.proxy] if self.origin == SETTING else [self.proxy, None]

    def _is_excepted(self, address: Address) -> bool:
        for entry in self.exceptions:
            if entry == "*":
                return True
            with suppress(ValueError):  # the standard library reads no ranges, and other programs do
                if ipaddress.ip_address(address.host) in ipaddress.ip_network(entry, strict=False):
                    return True
        names = ",".join(entry.removeprefix("*") for entry in self.exceptions)
        return bool(proxy_bypass_environment(address.host_port, {"no": names}))


def _is_on_this_machine(proxy: Proxy) -> bool:
    """Such as `ssh -D`, at whose far end loopback is another machine's."""
    with suppress(ValueError):
        return ipaddress.ip_address(proxy.host).is_loopback
    return proxy.host == "localhost"
