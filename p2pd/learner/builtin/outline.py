"""How large a model is, and what a run would train of it, from its configuration alone."""

from typing import Any

from accelerate import init_empty_weights  # type: ignore[import-untyped, unused-ignore]

from p2pd.core.genesis import TensorSpec
from p2pd.core.learning import AdapterSettings
from p2pd.learner.builtin.models import empty_model
from p2pd.learner.builtin.source import ModelSource
from p2pd.learner.quantized.checkpoint import read_scheme


class ModelOutline:
    """Owns the model, with no storage for its weights."""

    def __init__(self, source: ModelSource) -> None:
        config = source.settings()
        text, scheme = config.get("text_config") or config, read_scheme(config)
        positions = text.get("max_position_embeddings") or text.get("n_positions")
        self.positions: int | None = positions if isinstance(positions, int) else None
        self.quantization = scheme.name if scheme else None
        self._model: Any = empty_model(config)
        self.values: int = sum(each.numel() for each in self._model.parameters())

    def trained(self, adapter: AdapterSettings | None) -> list[TensorSpec]:
        """Call it once. Founding may leave out a few more layers, if text never reaches them."""
        model = self._model
        text = {*model.get_decoder().modules(), model.get_output_embeddings()}
        if model.config.get_text_config() is not model.config:
            for module in set(model.modules()) - text:
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad_(False)
        if adapter:
            from p2pd.learner.builtin.new_adapter import with_new_adapter  # PEFT is slow to import

            reached = {path for path, module in model.named_modules() if module in text}
            with init_empty_weights():
                model = with_new_adapter(model, adapter, reached.__contains__)
        return [
            TensorSpec(path=path, kind="float", shape=tuple(parameter.shape), role="trainable")
            for path, parameter in sorted(model.named_parameters())
            if parameter.requires_grad
        ]
