"""p2pd's speed with real daemons, beside hivemind's. docs/performance.md has the method."""
