"""From the tensors of a checkpoint to those of a live transformers model, and back, by transformers' rules.

Many architectures are stored under older names, and with one tensor for each expert that the model fuses.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from p2pd.core.errors import UsageError
from p2pd.core.text import printable


class StoredNames:
    """The rules of one model, whose parameters need no values."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._live = model.state_dict()
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def live_path(self, name: str) -> str | None:
        """The tensor that a stored one becomes, or goes into. None if the model has no use for it."""
        path, _ = self._match(name)
        return path if path in self._live else None

    def is_converted(self, name: str) -> bool:
        """Whether loading fuses, splits or reorders its values."""
        return self._match(name)[1] is not None

    def is_ignored(self, name: str) -> bool:
        """Whether transformers expects to leave it behind, as it does a head that predicts several tokens."""
        patterns = self._model._keys_to_ignore_on_load_unexpected or ()  # noqa: SLF001
        return self.live_path(name) is None and any(re.search(pattern, name) for pattern in patterns)

    def to_live(self, tensors: Mapping[str, Tensor], remedy: str) -> dict[str, Tensor]:
        """Tensors that the model has no use for keep their names."""
        by_pattern = {pattern: rule for rule in self._converters for pattern in rule.source_patterns}
        live, pending = {}, dict[str, Any]()
        for name in sorted(tensors, key=dot_natural_key):  # expert 2 comes before expert 10
            path, pattern = self._match(name)
            if path not in self._live:
                live[name] = tensors[name]
            elif pattern is None:
                live[path] = tensors[name]
            else:
                if path not in pending:
                    pending[path] = copy.deepcopy(by_pattern[pattern])
                pending[path].add_tensor(path, name, pattern, tensors[name])
        for path, converter in pending.items():
            try:
                made = converter.convert(path, model=self._model, config=self._model.config)
            except (LookupError, RuntimeError, ValueError) as error:
                cause = printable(str(error), 200).rstrip(".")
                raise UsageError(
                    "wrong_shape", f"The checkpoint's parts of `{path}` do not fit together: {cause}.", remedy
                ) from None
            for name, value in made.items():
                live[name] = (value[0] if isinstance(value, list) else value).contiguous()
        return live

    def to_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """As `save_pretrained` writes them, which is what other tools read."""
        return dict(revert_weight_conversion(self._model, dict(tensors)))

    def _match(self, name: str) -> tuple[str, str | None]:
        prefix = self._model.base_model_prefix
        path, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self._live)
        if path not in self._live and name in self._live:
            return name, None
        return path, pattern
