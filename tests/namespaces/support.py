"""Nodes on the hosts of an `Internet`, with the default port, as users run them."""

import json

import pytest

from tests.namespaces.internet import GET_TOOLS, PORT, faketime_library

LISTEN = ("--listen", f"0.0.0.0:{PORT}")

needs_faketime = pytest.mark.skipif(not faketime_library(), reason=f"needs libfaketime; {GET_TOOLS}")


def found(cluster, host, *arguments, merge=None, **rounds):
    tables = {"rounds": {"window": "1s"} | rounds} | ({"merge": merge} if merge else {})
    return cluster.found(*LISTEN, *arguments, prefix=host.prefix, **tables)


def join(cluster, host, token=None, *arguments):
    return cluster.join(*LISTEN, *arguments, token=token, prefix=host.prefix)


def invite(node, *arguments):
    return node.cli("invite", *arguments).stdout.strip()


def address_of(node, host):
    return f"{host.address}:{PORT}/p2p/{node.peer_id}"


def start(*nodes):
    for node in nodes:
        node.start(wait=False)
    for node in nodes:
        node.wait_until_up()


def neighbours(node):
    return {peer["peer_id"] for peer in node.peers() if peer["connected"]}


def wait_linked(node, *others):
    node.wait(lambda _: neighbours(node) >= {other.peer_id for other in others}, "its peers")


def link_between(node, other):
    return next((peer for peer in node.peers() if peer["peer_id"] == other.peer_id and peer["connected"]), {})


def wait_route(node, other, route):
    node.wait(lambda _: link_between(node, other).get("route") == route, f"a {route} link")


def wait_warning(node, words):
    node.wait(lambda status: any(words in warning for warning in status["warnings"]), f"the warning: {words}")


def authors(node):
    return {candidate["peer_id"] for head in node.heads() for candidate in head["candidates"]}


def doctor(node):
    """The network's checks, by name. The exit code must agree with them."""
    done = node.cli("doctor", "--json", check=False)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["ok"] else 1)
    assert report["ok"] == all(check["outcome"] != "fail" for check in report["checks"])
    return {check["name"]: check for check in report["checks"]}


def ping(node, other):
    return json.loads(node.cli("ping", other.peer_id, "--json").stdout)
