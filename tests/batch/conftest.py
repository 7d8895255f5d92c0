import pytest

from priosched import Retry, run_batch


@pytest.fixture
def path(tmp_path):
    return tmp_path / "jobs.db"


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, path):
    return path if request.param == "sqlite" else request.getfixturevalue("database")


@pytest.fixture
def run(store):
    """`run_batch` on the test's store, with a short backoff."""
    return lambda handler, jobs, **options: run_batch(
        handler, jobs, **{"store": store, "name": "test", "retry": Retry(base=0.001), **options}
    )
