"""p2pd's speed with real daemons, beside hivemind's. docs/measurements.md has the method."""
