"""The clock on which the scheduler, its limits and its events measure time.

It is `perf_counter`, which on most systems is the same clock as `monotonic`. On Windows up to Python 3.12,
`monotonic` advances only 64 times a second, so no rate limit could allow more starts than that.
"""

from time import perf_counter

now = perf_counter
