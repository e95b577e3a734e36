"""Trying the start of a node's data on the run's tokenizer, before any time is spent on the model."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from p2pd.core.config import NodeSettings
from p2pd.core.learning import require_reference
from p2pd.core.manifest import RunSettings
from p2pd.data.dataset import Dataset
from p2pd.data.encoding import Encoder
from p2pd.data.examples import Example
from p2pd.data.mixing import every_dataset
from p2pd.data.tokenizer import load_tokenizer, save_tokenizer, source_stop_ids
from p2pd.learner.builtin import tiny
from p2pd.learner.builtin.source import ModelSource


def encoder_for(node: NodeSettings, run: RunSettings, tokenizer: Any, stops: Sequence[int]) -> Encoder:
    train = run.train
    return Encoder(tokenizer, train.sequence_length, node.skip_bad_records, stops, train.template_arguments)


def check_before_founding(node: NodeSettings, run: RunSettings) -> None:
    """Once the genesis holds a chat template, it is too late to name another."""
    if node.data and node.model_source:
        source = ModelSource(node.model_source, node.chat_template)
        source.settings()  # this says best what is wrong with a model
        tokenizer, stops = tokenizer_of(source)
        check_data(node, run, encoder_for(node, run, tokenizer, stops))


def tokenizer_of(source: ModelSource) -> tuple[Any, list[int]]:
    """As every node of a run on this model would load it, and its stop tokens. It reads no weights."""
    with TemporaryDirectory() as folder:
        save_tokenizer(source.tokenizer(), Path(folder))
        tokenizer = load_tokenizer({file.name: file for file in Path(folder).iterdir()})
    return tokenizer, [] if source.name == tiny.NAME else source_stop_ids(source.name)


def check_data(node: NodeSettings, run: RunSettings, encoder: Encoder) -> list[str]:
    """Raises `UsageError` for what the run cannot learn from. Returns what it passes over, for the log."""
    notices = [notice for dataset in every_dataset(node) for notice in _check(dataset, run, encoder)]
    return list(dict.fromkeys(notices + encoder.warnings))


def _check(dataset: Dataset, run: RunSettings, encoder: Encoder) -> list[str]:
    examples, found = dataset.start(), dataset.summary
    if found.pairs:
        require_reference(run.adapter, dataset.pattern)
    skipped_before = encoder.skipped
    for example in examples:
        if example.is_chat:
            _try_template(encoder, example)
    if encoder.skipped - skipped_before == len(examples):
        raise encoder.refusal_of_all(dataset.pattern)
    return dataset.notices(encoder.chats.mentions)


def _try_template(encoder: Encoder, chat: Example) -> None:
    """The encoder raises, or counts the example as skipped: once, even if it is a pair."""
    for side in chat.sides if chat.is_pair else [chat]:
        if encoder.written(side) is None:
            return
