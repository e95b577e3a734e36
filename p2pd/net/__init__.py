"""The network: connections, admission, peer exchange, gossip and chunk transfer.

The protocols are libp2p's (multistream, Noise, yamux, gossipsub), and this package owns the sockets.
libp2p's own host would serve strangers before admission, keep control and bulk traffic on one
connection, and hide which step of a dial failed. protocols/wire.md is the specification.
"""
