"""Which task runs next, as a state machine. It has no thread, clock, randomness or I/O, and runs no user code.

Start at `dispatcher.py`.
"""
