"""What a node does in striped rounds: as an author, as a reducer, and as the proposer."""
