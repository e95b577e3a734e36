"""Muon for plain, DDP and FSDP2 models, with the same result on any number of ranks."""

from p2pd.learner.muon.optimizer import ShardedMuon

__all__ = ["ShardedMuon"]
