import pytest

from ..http.conftest import closed  # noqa: F401
from ..nginx import nginx
from ..pool.conftest import caplog, clock  # noqa: F401
from ..postgres import or_skip


@pytest.fixture
def real():
    with or_skip(nginx()) as server:
        yield server
