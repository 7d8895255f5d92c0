"""The threads around the core: the lock, the workers, the timer, the Future, exit, Ctrl-C and fork.

Start at `pool.py`, which puts the parts together, and then read `monitor.py` and `workers.py`.
"""
