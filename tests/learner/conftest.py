import pytest
import torch

from tests.learner.scripted import ScriptedDaemon

DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")],
    ),
]


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture
def new_daemon(tmp_path):
    daemons = []

    def start(run=None, **node):
        daemons.append(ScriptedDaemon(tmp_path / f"home-{len(daemons)}", run, **node))
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.close()


@pytest.fixture
def daemon(new_daemon):
    return new_daemon()
