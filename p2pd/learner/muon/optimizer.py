"""The optimizer: check on every rank, then update."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, overload

import torch
from torch import Tensor, nn

from p2pd.core.errors import UsageError
from p2pd.learner.model_state import unwrap
from p2pd.learner.muon import checks, saved, selection, shards, updates
from p2pd.learner.muon.manifest import MuonManifest
from p2pd.learner.muon.weights import Weight, find_weights
from p2pd.learner.ranks import local, ranks_of, reshard


class ShardedMuon(torch.optim.Optimizer):
    """Muon for the `selected` matrices (by default the hidden ones), and AdamW for the other parameters.

    Make it after sharding or wrapping the model. Every rank must make it, step it and load its state
    together. A failed check raises the same `P2pdError` on all of them, and changes nothing.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        *,
        selected: Iterable[str | Tensor] | None = None,
        weight_decay: float = 0.01,
        master_weights: bool = False,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(
                "not_a_model",
                f"ShardedMuon was given a {type(model).__name__}.",
                "Pass the model itself, not its parameters.",
            )
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas, "eps": eps}
        reshard(model)
        self._model = unwrap(model)
        self._ranks = ranks_of(model)
        self._master_weights = bool(master_weights)
        self._stacks = True  # on a GPU, matrices of one shape share their kernels
        with self._ranks.together() as facts:
            checks.read_settings(defaults)
            self._weights = find_weights(self._model)
            self._trainable = [weight for weight in self._weights if weight.parameter.requires_grad]
            if selected is None:
                self._selected = selection.hidden_matrices(self._model, self._weights)
            else:
                self._selected = selection.resolve(selected, self._weights)
            if not self._trainable:
                raise UsageError("nothing_to_train", "The model has no trainable parameter.", "Unfreeze one.")
            for weight in self._trainable:
                checks.check_dtype(weight, self._master_weights)
            self.manifest = MuonManifest.of(self._weights, self._selected)
            facts["their parameters or selection"] = self.manifest.id
            facts["master_weights"] = self._master_weights
        self._muon = [weight for weight in self._trainable if weight.id in self._selected]
        self._adamw = [weight for weight in self._trainable if weight.id not in self._selected]
        groups = [
            {"algorithm": algorithm, "params": [leaf for weight in weights for leaf in weight.leaves]}
            for algorithm, weights in (("muon", self._muon), ("adamw", self._adamw))
        ]
        super().__init__(groups, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) == 2:
            raise UsageError(
                "groups_fixed",
                "ShardedMuon has two parameter groups, and they hold every trainable parameter.",
                "Add the parameters to the model, and make a new optimizer.",
            )
        super().add_param_group(param_group)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update each parameter that has a gradient. Gradients are left as they are."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with self._ranks.together() as facts:
            self._check_model()
            for weight in self._weights:
                for gradient in weight.gradients:
                    checks.check_gradient(weight, gradient, self._master_weights)
            muon, adamw = (checks.read_settings(group) for group in self.param_groups)
            facts["which parameters have gradients"] = [bool(w.gradients) for w in self._trainable]
            facts["their learning rate or another setting"] = [muon, adamw]
        with torch.no_grad():
            self._step_muon([weight for weight in self._muon if weight.gradients], muon)
            for weight in self._adamw:
                if weight.gradients:
                    self._descend([weight], [updates.adamw_update(*self._advance(weight), adamw)], adamw)
        return loss

    def _step_muon(self, weights: list[Weight], settings: updates.Settings) -> None:
        sizes = [weight.parameter.numel() for weight in weights]
        muon_updates = partial(updates.muon_updates, stacks=self._stacks)
        for owners in shards.batches([weight.split for weight in weights], sizes):
            batch = [weights[index] for index in owners]
            states, gradients = zip(*map(self._advance, batch), strict=True)
            directions = updates.nesterov(states, gradients, settings)
            if splits := [weight.split for weight in batch if weight.split]:
                results = shards.map_whole(muon_updates, directions, splits, list(owners.values()))
            else:
                results = muon_updates(directions)
            self._descend(batch, results, settings)

    def _advance(self, weight: Weight) -> tuple[updates.State, Tensor]:
        """Count a step for `weight`. Returns its state, and its gradient summed over its leaves."""
        values = local(weight.parameter)
        dtype = updates.state_dtype(values)
        state = self.state[weight.parameter]
        if not state:
            state["step"] = 0
            for name in self._state_names(weight):
                state[name] = values.to(dtype) if name == "master" else torch.zeros_like(values, dtype=dtype)
        state["step"] += 1
        first, *others = (local(gradient).to(dtype) for gradient in weight.gradients)
        return state, sum(others, first)

    def _descend(self, weights: list[Weight], moves: list[Tensor], settings: updates.Settings) -> None:
        values = [local(weight.parameter) for weight in weights]
        updates.descend(values, [self.state[weight.parameter] for weight in weights], moves, settings)

    def _state_names(self, weight: Weight) -> list[str]:
        """The tensors kept for a weight, each of its shard's shape."""
        names = ["momentum_buffer"] if weight.id in self._selected else ["exp_avg", "exp_avg_sq"]
        has_master = self._master_weights and weight.parameter.dtype != torch.float32
        return [*names, "master"] if has_master else names

    def _check_model(self) -> None:
        reshard(self._model)
        checks.check_unchanged(self.manifest, self._weights, find_weights(self._model))

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, in plain tensors and built-in types. It needs no other rank."""
        return super().state_dict() | {
            "manifest": self.manifest.model_dump(),
            "master_weights": self._master_weights,
            "shards": {weight.id: saved.describe_shard(weight) for weight in self._trainable},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore on every rank or on none. Parameters are not touched."""
        with self._ranks.together() as facts:
            self._check_model()
            saved.check_header(state_dict, self.state_dict(), self.manifest)
            leaves = [leaf for group in self.param_groups for leaf in group["params"]]
            by_leaf = {weight.parameter: weight for weight in self._trainable}
            by_index = {index: by_leaf[leaf] for index, leaf in enumerate(leaves) if leaf in by_leaf}
            state = {}
            for index, entry in state_dict["state"].items():
                # Merely reading `optimizer.state[parameter]` leaves an empty entry.
                if entry == {}:
                    continue
                if index not in by_index:
                    raise saved.malformed(f"entry {index!r} belongs to no parameter")
                weight = by_index[index]
                state[weight.parameter] = saved.copy_state(entry, weight, self._state_names(weight))
            steps = [state.get(weight.parameter, {}).get("step") for weight in self._trainable]
            facts["the step at which their state was saved"] = steps
        # Keyed by parameter, not by index, the tensors escape torch's cast to the parameter's dtype.
        super().load_state_dict({"state": state, "param_groups": state_dict["param_groups"]})
