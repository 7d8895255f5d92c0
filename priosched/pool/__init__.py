"""The one lock, the threads, the clock, the Future, exit, Ctrl-C and fork."""
