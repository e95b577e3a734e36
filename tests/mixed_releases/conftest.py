import pytest

from tests.mixed_releases.releases import CHECKOUT, COMMITS, install


@pytest.fixture(scope="session", params=COMMITS)
def old(request, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        folder = folder.parent  # each xdist worker has a folder of its own within the session's
    return install(request.param, folder)


@pytest.fixture
def new():
    return CHECKOUT


@pytest.fixture(params=["old-new", "new-old"])
def pair(request, old, new):
    """Both releases, each way round."""
    return (old, new) if request.param == "old-new" else (new, old)
