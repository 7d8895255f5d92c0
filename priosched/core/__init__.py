"""Who runs next, as a state machine: no thread, clock, randomness, I/O or user code."""
