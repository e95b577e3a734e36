"""The reader and writer of torch files, for callers that should load torch only on meeting one."""

from p2pd.tensors.formats import TorchBackend


def torch_backend() -> TorchBackend:
    from p2pd.learner import torch_files

    return torch_files
