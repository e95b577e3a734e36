"""Links between members that cannot dial each other: libp2p's circuit relay v2, and then DCUtR."""
