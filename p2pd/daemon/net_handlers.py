"""Answers to the control requests that concern the network."""

from p2pd.control.server import Handler
from p2pd.core.canonical import Record
from p2pd.daemon.node import Node


def handlers(node: Node) -> dict[type[Record], Handler]:
    return {}
