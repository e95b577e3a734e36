"""Two ways to carry streams after libp2p's Noise handshake. Both put the same bytes on the wire.

`stock` is libp2p's own code. `fast` and `records` do the same job with far fewer copies and task switches.
"""
