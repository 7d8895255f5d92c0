"""The state machine that decides which task runs next.

It has no thread, clock, randomness or I/O, and runs no user code. Start at `dispatcher.py`.
"""
