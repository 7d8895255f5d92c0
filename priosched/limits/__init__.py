"""The limits that the user has stated. This code reads no clock, and does no I/O."""
