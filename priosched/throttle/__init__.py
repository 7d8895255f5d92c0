"""What a service says about when to call it, and what follows. This code reads no clock, and does no I/O."""
