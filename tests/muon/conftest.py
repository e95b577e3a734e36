import pytest
import torch

from p2pd.learner.libraries import tame_libraries

tame_libraries()

NEEDS_CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request):
    return request.param
