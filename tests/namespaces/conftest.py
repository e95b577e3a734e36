import pytest

from tests.namespaces.internet import Internet, obstacle


@pytest.fixture
def internet():
    if why := obstacle():
        pytest.skip(why)
    with Internet() as made:
        yield made
