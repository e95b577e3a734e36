import os

import ml_dtypes  # noqa: F401 - so that tests may write "bfloat16" for a numpy dtype
import pytest
from hypothesis import HealthCheck, settings

from p2pd.core.startup import importing
from p2pd.learner.libraries import tame_libraries
from tests.forking import SERVERS
from tests.harness import Cluster, environment

tame_libraries()
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing():
        return (yield)


@pytest.fixture(autouse=True, scope="session")
def _forking():
    with SERVERS.opened(environment()):
        yield


@pytest.fixture(autouse=True)
def _no_real_home(tmp_path_factory, monkeypatch):
    """A test that forgets --home must not find the developer's own node."""
    monkeypatch.setenv("P2PD_HOME", str(tmp_path_factory.getbasetemp() / "no-home"))


@pytest.fixture
def cluster(tmp_path):
    made = Cluster(tmp_path)
    yield made
    made.close()
    for node in made.nodes:
        assert "Traceback" not in node.log(), node.log()[-8000:]
