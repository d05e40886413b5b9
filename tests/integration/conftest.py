import pytest

import scalarscan as ss


@pytest.fixture
def enabled():
    with ss.enable():
        yield
