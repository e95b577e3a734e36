"""The long-running process that wires the network, the rounds, the store and the learner together."""
