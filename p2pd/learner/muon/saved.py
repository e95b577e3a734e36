"""Checking a state dictionary against the optimizer that is to load it."""

from typing import Any

from pydantic import ValidationError
from torch import Tensor

from p2pd.core.canonical import first_problem
from p2pd.core.errors import UsageError
from p2pd.learner.muon.checks import read_settings
from p2pd.learner.muon.manifest import VERSION, MuonManifest
from p2pd.learner.muon.updates import State, state_dtype
from p2pd.learner.muon.weights import Weight
from p2pd.learner.ranks import local

START_OVER = "Load the state that was saved for this model and rank, or go on without it."


def malformed(problem: str) -> UsageError:
    return UsageError("state_malformed", f"This is not a valid ShardedMuon state: {problem}.", START_OVER)


def describe_shard(weight: Weight) -> str:
    split = weight.split
    if split is None or split.group.size() == 1:
        return "whole"
    return f"shard {split.group.rank()} of {split.group.size()} along dimension {split.dim}"


def check_header(saved: Any, own: dict[str, Any], manifest: MuonManifest) -> None:
    """Compare all but the tensors with `own`, the state dictionary of the live optimizer."""
    if not isinstance(saved, dict) or not isinstance(saved.get("manifest"), dict):
        raise malformed("it has no manifest")
    _check_manifest(saved["manifest"], manifest)
    for key, kind in (("master_weights", bool), ("shards", dict), ("state", dict), ("param_groups", list)):
        if not isinstance(saved.get(key), kind):
            raise malformed(f"{key} is not a {kind.__name__}")
    if saved["master_weights"] != own["master_weights"]:
        raise UsageError(
            "state_master_weights",
            f"The state was saved with master_weights={saved['master_weights']}.",
            "Make the optimizer with the same setting.",
        )
    for name, shard in own["shards"].items():
        if saved["shards"].get(name) != shard:
            raise UsageError(
                "state_topology",
                f"The state of {name} was saved as {saved['shards'].get(name)}, and is needed as {shard}.",
                START_OVER,
            )
    if _members(saved["param_groups"]) != _members(own["param_groups"]):
        raise malformed("its parameter groups do not match its manifest")
    for group in saved["param_groups"]:
        read_settings(group)


def _members(groups: list[Any]) -> list[object]:
    return [(g.get("algorithm"), g.get("params")) if isinstance(g, dict) else None for g in groups]


def _check_manifest(saved: dict[str, Any], manifest: MuonManifest) -> None:
    if saved.get("version") != VERSION:
        raise UsageError(
            "manifest_version",
            f"The state has manifest version {saved.get('version')!r}; this release reads {VERSION}.",
            "Load it with the release that saved it, or go on without it.",
        )
    try:
        difference = MuonManifest.model_validate(saved).difference(manifest)
    except ValidationError as error:
        raise malformed(first_problem(error)) from None
    if difference:
        raise UsageError(
            "manifest_mismatch", f"The model is not the one in the saved manifest: {difference}.", START_OVER
        )


def copy_state(saved: Any, weight: Weight, names: list[str]) -> State:
    """A checked copy of one weight's state, on that weight's device."""
    if not isinstance(saved, dict) or saved.keys() != {"step", *names}:
        raise malformed(f"the state of {weight.id} must hold exactly step, {', '.join(names)}")
    if type(saved["step"]) is not int or saved["step"] < 0:
        raise malformed(f"{weight.id} is at step {saved['step']!r}")
    values = local(weight.parameter)
    dtype = state_dtype(values)
    for name in names:
        tensor = saved[name]
        if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != (values.shape, dtype):
            raise malformed(f"{name} of {weight.id} is not a {dtype} tensor of shape {tuple(values.shape)}")
    return {"step": saved["step"]} | {name: saved[name].to(values.device, copy=True) for name in names}
