"""Stores as released versions wrote them. Never make these files again."""

import shutil
from pathlib import Path

from priosched import Job, TierStatus, batch_status

from ..postgres import query


def test_a_version_1_store_opens_whole(run, store):
    if isinstance(store, Path):
        shutil.copy(Path(__file__).with_name("store-v1.db"), store)
    else:
        query(store, Path(__file__).with_name("store-v1.sql").read_text(encoding="utf-8"), script=True)
    (status,) = batch_status(store)
    assert status.tiers == [TierStatus(20, 1, 0, 0), TierStatus(0, 1, 1, 0), TierStatus(-10, 0, 0, 1)]
    assert status.errors == {"failed": "OSError: é"}
    batch = [
        Job("done", {"n": [1]}, priority="critical", key="k"),
        Job(7),
        Job("failed"),
        Job("left", priority=-10),
    ]
    result = run(lambda job: "new", batch, name="v1")
    assert result.results == {"done": {"n": [1]}, 7: None, "failed": "new", "left": "new"}
    assert result.order == ["done", 7, "failed", "left"]
