"""What `p2pd doctor` makes of the ways out of this machine, and of the router before it."""

from collections.abc import Iterator, Sequence

from p2pd.cli.doctor.local_checks import Check
from p2pd.control.net_messages import LinkReport
from p2pd.core.network import DEFAULT_PORT, Address, NetworkSettings
from p2pd.core.text import short
from p2pd.net.diagnostics.probe import Attempt, Findings

_KINDS = {"": "TCP", "ws": "WebSocket", "wss": "WebSocket with TLS"}
_NO_WAY_OUT = ("no_answer", "unreachable", "unresolved")


def ways_out(findings: Findings) -> Iterator[Check]:
    choice, tried = findings.proxies, findings.ways
    if choice.problem:
        remedy = "Correct the variable, or set `proxy` in node.toml."
        yield Check("proxy", "warn", choice.problem, remedy, "bad_proxy")
    elif choice.proxy:
        yield Check("proxy", "ok", f"This node's proxy is {choice.proxy}, from {choice.origin}.")
    if not tried:
        return
    working = [attempt for attempt in tried if attempt.got_through]
    works = dict.fromkeys(map(_way, working))
    fails = [way for way in dict.fromkeys(map(_way, tried)) if way not in works]
    message = " ".join(
        f"{label}: {', '.join(ways)}." for label, ways in (("Works", works), ("Fails", fails)) if ways
    )
    proxied = [attempt for attempt in tried if attempt.proxy]
    proxy_works = any(attempt.proxy for attempt in working)
    goes_by_proxy = any(choice.ways_to(attempt.address)[0] for attempt in working)
    if working and goes_by_proxy and not proxy_works:
        error = proxied[0].error
        assert error
        remedy = 'Set proxy = "none" in node.toml: this node needs none.'
        yield Check("ways out", "warn", f"{message} {error.message}", remedy, error.reason)
    elif any(attempt.proxy in choice.ways_to(attempt.address) for attempt in working):
        yield Check("ways out", "ok", message)
    elif working:
        remedy = f"Take {working[0].address.host} out of `no_proxy`, in node.toml or the environment."
        yield Check("ways out", "warn", message, remedy, "proxy_not_used")
    elif proxied and (error := proxied[0].error):
        yield Check("ways out", "warn", message, error.remedy, error.reason)
    elif all(attempt.error and attempt.error.reason in _NO_WAY_OUT for attempt in tried):
        remedy = "If this network lets nothing out but through a proxy, name it with `proxy` in node.toml."
        yield Check("ways out", "warn", message, remedy, "no_way_out")


def _way(attempt: Attempt) -> str:
    return f"{_KINDS[attempt.address.web]} {'through the proxy' if attempt.proxy else 'directly'}"


def router(settings: NetworkSettings, findings: Findings, links: Sequence[LinkReport]) -> Iterator[Check]:
    relayed = [short(link.peer_id) for link in links if link.route == "relayed"]
    now = f" Relayed now: {', '.join(relayed)}." if relayed else ""
    found = findings.router
    if found is None:
        if relayed:
            message = f"No member is reached over plain TCP, so this node punches no holes.{now}"
            yield Check("router", "ok", message)
        return
    outside, who = found.outside[0].host, f"peer {short(found.seen_by)}"
    if found.kind == "none":
        yield Check("router", "ok", f"No NAT stands between this node and {who}.{now}")
    elif any(result.problem is None for result in findings.dial_back):
        yield Check("router", "ok", f"A NAT at {outside}, which forwards a port to this node.{now}")
    elif not settings.listen:
        message = f"A NAT at {outside}. Since this node listens nowhere, it punches no holes.{now}"
        yield Check("router", "ok", message)
    elif found.kind in ("keeps_ports", "steady_ports"):
        how = "keeps port numbers" if found.kind == "keeps_ports" else "shows every peer the same port"
        message = f"A NAT at {outside}, which {how}. Links to nodes behind such routers go direct.{now}"
        yield Check("router", "ok", message)
    else:
        message = f"A NAT at {outside}, which gives every connection another port. Links to closed nodes"
        if found.kind == "changes_ports":
            message = f"A NAT at {outside}, which changes port numbers. Links to closed nodes probably"
        port = Address.parse(settings.listen[0]).port or DEFAULT_PORT
        remedy = (
            f"Training works so. For direct links, forward TCP port {port} on the router, and set "
            f'announce = ["{Address(found.outside[0].family, outside, port).host_port}"] in node.toml.'
        )
        yield Check("router", "warn", f"{message} stay relayed.{now}", remedy, found.kind)
