"""`map` reports a failure of its input only after the results of the calls that had begun."""

import pytest


@pytest.mark.parametrize("with_options", [False, True])
def test_map_with_a_buffersize_loses_no_result_when_its_input_raises(make, with_options):
    def numbers():
        yield from range(6)
        raise OSError("the file has gone")

    sched, results = make(2), []
    executor = sched.with_options(key="k") if with_options else sched
    with pytest.raises(OSError, match="the file has gone"):
        for result in executor.map(str, numbers(), buffersize=4):
            results.append(result)
    assert results == list("012345")
