"""Turning the owner's model source into a base and round 0."""

import json
import shutil
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors.torch import save_file

from p2pd.core.config import NodeSettings
from p2pd.core.errors import UsageError
from p2pd.core.genesis import BaseFileName
from p2pd.core.manifest import RunSettings
from p2pd.data.tokenizer import save_tokenizer
from p2pd.learner.builtin.checkpoint import Checkpoint
from p2pd.learner.builtin.configuration import CHANGE_SOURCE, loads_as_text
from p2pd.learner.builtin.models import base_model, empty_model, files_in, mark_quantized
from p2pd.learner.builtin.new_adapter import FOUND_AGAIN, with_new_adapter
from p2pd.learner.builtin.source import ModelSource
from p2pd.learner.builtin.text_path import TextPath
from p2pd.learner.founding import found
from p2pd.learner.link import DaemonLink
from p2pd.learner.model_state import named_tensors, untied
from p2pd.learner.quantized.checkpoint import quantize_nf4, read_scheme
from p2pd.learner.quantized.renaming import under_live_names
from p2pd.store.store import HeadFiles


def make_genesis(
    link: DaemonLink,
    settings: RunSettings,
    node: NodeSettings,
    folder: Path,
    device: torch.device,
    protocol: int = 2,
) -> None:
    if node.model_source is None:
        raise UsageError(
            "no_source", "The run has no genesis yet, and no model to make it from.", CHANGE_SOURCE
        )
    source = ModelSource(node.model_source, node.chat_template)
    checkpoint = Checkpoint.read(node.checkpoint) if node.checkpoint else None
    try:
        model = founding_model(source, checkpoint, settings, folder, device, protocol)
        files = {name: folder / name for name in get_args(BaseFileName) if (folder / name).exists()}
        if settings.adapter is None:
            del files["model.safetensors"]  # round 0 holds the weights
        found(link, model, source.base_id, files)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def make_genesis_on(link: DaemonLink, settings: RunSettings, earlier: HeadFiles, folder: Path) -> None:
    """With a new adapter on the very files of an earlier run's base, which no node then has to fetch."""
    assert settings.adapter
    config = json.loads(earlier.base["config.json"].read_bytes())
    scheme = read_scheme(config)
    _require_trainable(settings, config, scheme.name if scheme else None, "none")
    folder.mkdir(parents=True)
    try:
        files = {name: folder / name for name in get_args(BaseFileName) if name in earlier.base}
        for name, file in files.items():
            shutil.copyfile(earlier.base[name], file)
        model = base_model(files_in(folder))
        model = with_new_adapter(model, settings.adapter, TextPath(model).can_adapt)
        found(link, model, earlier.genesis.base.id, files)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def founding_model(
    source: ModelSource,
    checkpoint: Checkpoint | None,
    settings: RunSettings,
    folder: Path,
    device: torch.device,
    protocol: int = 2,
) -> Any:
    """Write the base to `folder` as a stock checkpoint, and build the model of round 0 from those files.

    `device` quantises, one layer at a time. The model stays on the CPU. In `protocol` 1 it is the model that
    release 0.1.0 builds from the same files.
    """
    config = source.settings()
    scheme = read_scheme(config)
    wanted = settings.model.quantization if settings.model else "none"
    _require_trainable(settings, config, scheme.name if scheme else None, wanted)
    tokenizer = source.tokenizer()
    if scheme is None:
        starts_from_text = checkpoint is not None and not checkpoint.is_of_a_wrapper
        dense = source.dense_model(text_only=protocol == 1 or starts_from_text)
        if checkpoint and not checkpoint.is_adapter:
            checkpoint.load_weights(dense)
        config = json.loads(dense.config.to_json_string()) | {"architectures": [type(dense).__name__]}
        tensors = {path: value.detach().contiguous() for path, value in untied(named_tensors(dense)).items()}
        if wanted == "nf4":
            mark_quantized(dense)
            config["quantization_config"] = quantize_nf4(dense, tensors, device, TextPath(dense).calls)
    elif checkpoint and not checkpoint.is_adapter:
        raise UsageError(
            "bad_checkpoint",
            f"{checkpoint.path} holds whole weights, which cannot replace those of a quantised model.",
            "Name an adapter as `checkpoint` in node.toml, or a dense model as `model_source`.",
        )
    else:
        tensors = under_live_names(empty_model(config), source.stored_tensors(), scheme)
    folder.mkdir(parents=True)
    save_tokenizer(tokenizer, folder)
    if generation := source.generation_config():
        generation.to_json_file(folder / "generation_config.json")
    if protocol > 1:  # release 0.1.0 refuses a genesis with these
        for name, file in source.processor_files().items():
            shutil.copyfile(file, folder / name)
    config.pop("_name_or_path", None)
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True), "utf-8")
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

    model = base_model(files_in(folder))
    if len(tokenizer) > (rows := model.get_input_embeddings().weight.shape[0]):
        raise UsageError(
            "bad_model",
            f"The tokenizer has {len(tokenizer)} tokens, but the model only {rows}.",
            CHANGE_SOURCE,
        )
    text_path = TextPath(model)
    if settings.adapter:
        # A script that was written for release 0.1.0 joins with PEFT's own choice, idle layers included.
        keeps_idle = protocol == 1 and loads_as_text(model.config)
        is_wanted = text_path.survives_adapter if keeps_idle else text_path.can_adapt
        model = with_new_adapter(model, settings.adapter, is_wanted)
    elif protocol > 1:
        text_path.freeze_the_rest()
    if checkpoint and checkpoint.is_adapter:
        checkpoint.load_adapter(model)
    return model


def _require_trainable(
    settings: RunSettings, config: dict[str, Any], stored: str | None, wanted: str
) -> None:
    text = config.get("text_config") or config
    limit = text.get("max_position_embeddings") or text.get("n_positions")
    if isinstance(limit, int) and settings.train.sequence_length > limit:
        raise UsageError(
            "sequence_too_long",
            f"`sequence_length` is {settings.train.sequence_length}, past the model's {limit} positions.",
            FOUND_AGAIN,
        )
    if stored and wanted not in ("none", stored):
        raise UsageError(
            "already_quantized",
            f"The model is stored as {stored.upper()}, so it cannot be quantised to {wanted.upper()}.",
            CHANGE_SOURCE,
        )
    if (kind := stored or wanted) == "none":
        return
    if settings.adapter is None:
        raise UsageError(
            "quantized_base",
            f"The run trains every weight, but a base quantised to {kind.upper()} cannot be trained.",
            "Add an [adapter] table to run.toml, and found the run again in a new home.",
        )
    if settings.adapter.dora:
        raise UsageError(
            "unsupported_adapter", f"DoRA needs a dense base, and this one is {kind.upper()}.", FOUND_AGAIN
        )
