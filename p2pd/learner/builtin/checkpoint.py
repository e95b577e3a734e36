"""`checkpoint`: the weights or the PEFT adapter that a run starts from, in place of the source's own."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from p2pd.core.errors import P2pdError, UsageError
from p2pd.learner import torch_files
from p2pd.learner.adapters.names import saved_name
from p2pd.learner.adapters.pinning import adapter_config, first_difference
from p2pd.learner.model_state import named_tensors, ties
from p2pd.learner.ranks import local
from p2pd.learner.stored_names import StoredNames
from p2pd.learner.torch_state import to_state_dict
from p2pd.tensors.formats import Reader

_CHANGE = "Name another `checkpoint` in node.toml."
_MAX_EXPANDED_BYTES = 64 << 30  # it is the owner's own file


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's tensors, and its `adapter_config.json` if it has one."""

    path: Path
    tensors: Mapping[str, Tensor]
    adapter_settings: dict[str, Any] | None

    @classmethod
    def read(cls, name: str) -> Self:
        """A tensor file in any format, or a folder as transformers, PEFT or `p2pd export` writes it."""
        path = Path(name)
        settings_file = (path if path.is_dir() else path.parent) / "adapter_config.json"
        try:
            reader = Reader(lambda: torch_files, max_expanded_bytes=_MAX_EXPANDED_BYTES)
            tensors = to_state_dict(reader.file(path).tensors)
            settings = dict(json.loads(settings_file.read_bytes())) if settings_file.exists() else None
        except P2pdError as error:
            raise UsageError(error.reason, error.message, _CHANGE) from None
        except OSError as error:
            raise UsageError("bad_checkpoint", f"Cannot read {path}: {error.strerror}.", _CHANGE) from None
        except (ValueError, TypeError):
            raise UsageError("bad_checkpoint", f"{settings_file} is not a JSON object.", _CHANGE) from None
        return cls(path, tensors, settings)

    @property
    def is_adapter(self) -> bool:
        return any(".lora_" in path for path in self.tensors)

    @property
    def is_of_a_wrapper(self) -> bool:
        """Whether its language model lies inside another model, as in a vision-language one."""
        return any("language_model." in path or "text_model." in path for path in self.tensors)

    def load_weights(self, model: nn.Module) -> None:
        names = StoredNames(model)
        wanted = {name: value for name, value in self.tensors.items() if not names.is_ignored(name)}
        self._copy_into(model, names.to_live(wanted, _CHANGE), lambda path: path, every=True)

    def load_adapter(self, model: nn.Module) -> None:
        own = adapter_config(model)
        if own is None:
            raise UsageError(
                "bad_checkpoint",
                f"{self.path} is a LoRA adapter, but the run has no [adapter] table.",
                f"{_CHANGE} Or found the run again, with that table.",
            )
        if self.adapter_settings and (difference := first_difference(self.adapter_settings, own)):
            name, theirs, ours = difference
            raise UsageError(
                "wrong_adapter",
                f"The adapter in {self.path} has `{name}` = {theirs}, but the run's [adapter] gives {ours}.",
                f"{_CHANGE} Or found the run again with the same setting.",
            )
        self._copy_into(model, self._without_idle_layers(model), saved_name, every=False)

    def _without_idle_layers(self, model: nn.Module) -> dict[str, Tensor]:
        """PEFT's `all-linear` also adapts layers that text never reaches. Their B is still zero."""
        known = {saved_name(path) for path in named_tensors(model)}
        idle = {
            name.partition(".lora_")[0]
            for name, value in self.tensors.items()
            if name.endswith(".lora_B.weight") and name not in known and not value.any()
        }
        return {
            name: value for name, value in self.tensors.items() if name.partition(".lora_")[0] not in idle
        }

    def _copy_into(
        self,
        model: nn.Module,
        tensors: Mapping[str, Tensor],
        stored_name: Callable[[str], str],
        *,
        every: bool,
    ) -> None:
        """Fill `every` tensor, or else the trainable ones."""
        live = named_tensors(model)
        tied = ties(live)
        targets = {stored_name(path): tied.get(path, path) for path in live}
        values = {}
        for name, value in tensors.items():
            if name not in targets:
                raise UsageError(
                    "bad_checkpoint", f"{self.path} holds `{name}`, which the model lacks.", _CHANGE
                )
            target = live[targets[name]]
            if value.shape != target.shape:
                raise UsageError(
                    "wrong_shape",
                    f"`{name}` is {list(value.shape)} in {self.path}, but {list(target.shape)} in the model.",
                    _CHANGE,
                )
            if every or target.requires_grad or not isinstance(target, nn.Parameter):
                values[targets[name]] = value
            elif not torch.equal(value.to(target.dtype), target):
                raise UsageError(
                    "wrong_base", f"{self.path} has its own `{name}`, which the run freezes.", _CHANGE
                )
        for path, tensor in live.items():
            if path not in tied and path not in values and (every or tensor.requires_grad):
                raise UsageError("missing_tensor", f"{self.path} has no `{stored_name(path)}`.", _CHANGE)
        for path, value in values.items():
            target = live[path]
            # Copying a float32 checkpoint into a 16-bit model would round it.
            target.data = target.data.to(torch.promote_types(target.dtype, value.dtype))
            local(target).copy_(value)
