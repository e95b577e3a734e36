"""The long-running process that wires the swarm, the rounds, the store and the learner together."""
