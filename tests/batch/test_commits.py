from priosched.stores.sqlite.tables import GroupCommit

from ..support import PATIENCE, until


def test_waiters_share_a_write_and_try_for_themselves_if_it_fails(make, gate):
    sched, writes = make(4), []

    def write(items):
        writes.append(items)
        gate()
        if len(writes) == 2:
            raise OSError

    commits, saves = GroupCommit(write), []
    for item in "abcd":
        saves.append(sched.submit(commits.save, item))
        until(lambda: writes and len(commits._waiting) == len(saves))
    gate.open()
    assert [type(save.exception(PATIENCE)) for save in saves] == [type(None), OSError, type(None), type(None)]
    assert writes == [["a"], ["b", "c", "d"], ["c", "d"]]
