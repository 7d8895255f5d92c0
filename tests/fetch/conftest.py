import pytest

from ..nginx import nginx
from ..postgres import or_skip


@pytest.fixture
def real():
    with or_skip(nginx()) as server:
        yield server
