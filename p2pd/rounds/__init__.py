"""The round protocol as a pure state machine: no I/O, clock or randomness."""
