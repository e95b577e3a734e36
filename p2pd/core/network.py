"""The settings of a node that concern the network."""

from p2pd.core.canonical import Record

DEFAULT_PORT = 4710


class NetworkSettings(Record):
    listen: tuple[str, ...] = (f"/ip4/0.0.0.0/tcp/{DEFAULT_PORT}",)
    announce: tuple[str, ...] = ()
    bootstrap: tuple[str, ...] = ()
