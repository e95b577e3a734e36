"""`p2pd init --model`: choosing a run's settings from the model's size and the kind of data."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from p2pd.cli.home.create import source_path
from p2pd.core.config import NodeSettings, RunFile
from p2pd.core.config_reader import check_settings
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.learning import TrainSettings
from p2pd.core.manifest import RunSettings
from p2pd.core.startup import importing
from p2pd.core.text import printable, size_text
from p2pd.data.mixing import training_sets
from p2pd.learner.libraries import tame_libraries

if TYPE_CHECKING:
    from p2pd.data.estimate import DataEstimate
    from p2pd.learner.builtin.outline import ModelOutline

LARGE_VALUES = 1e9
LONGEST_ROW = 4096
ENOUGH_STEPS = 200  # twenty rounds, so that the warm-up and the decay have some each
_FEW_STEPS = 50
_NAME_A_MODEL = 'Give --model a hub id, a folder or "tiny". A private or gated model needs $HF_TOKEN.'


@dataclass(frozen=True)
class RunOptions:
    """What the user has said. The tables are as in run.toml."""

    model: str
    name: str | None
    lora: bool
    nf4: bool
    train: dict[str, Any]
    rounds: dict[str, Any]


@dataclass(frozen=True)
class RunPlan:
    table: dict[str, Any]  # as run.toml
    rows: list[tuple[str, object]]
    warnings: list[str]


def plan_run(options: RunOptions, node: NodeSettings) -> RunPlan:
    """It reads the model's configuration and tokenizer, and no weights."""
    table = _as_given(options)
    given = check_settings(table, RunFile, "The options")  # before the slow imports
    try:
        outline, data = _examine(table["model"]["source"], node, given.train)
    except P2pdError as error:
        if "node.toml" not in error.remedy or error.reason in ("bad_data", "bad_template"):
            raise
        is_offline = error.reason == "hub_unreachable"
        remedy = "Check the network, or give --model a folder." if is_offline else _NAME_A_MODEL
        raise type(error)(error.reason, error.message, remedy) from None
    _require_fit(options, given, outline, data)
    is_large, is_new = outline.values >= LARGE_VALUES, options.model == "tiny"
    if options.lora:
        table["adapter"] = {"rank": 16, "alpha": 32} if is_large else {"rank": 8, "alpha": 16}
    if given.rounds.unit is None and not node.script:
        table["rounds"]["epochs"] = 3 if data.has_answers and not data.has_pairs else 1
    total = _total_tokens(check_settings(table, RunFile, "The options"), data)
    length = options.train.get("sequence_length") or _row_length(outline, data, total, is_new)
    rows = 8 if is_new else 4
    table["train"] = {
        "learning_rate": _rate(options.lora, data.has_pairs, is_large, is_new),
        "batch_size": max(1, min(rows, int(total // (ENOUGH_STEPS * length)))) if total else rows,
        "sequence_length": length,
    } | options.train
    return _described(table, outline, data, total)


def _as_given(options: RunOptions) -> dict[str, Any]:
    try:
        source = source_path(options.model, Path.cwd() / "run.toml", hub=True)
    except (UsageError, OSError):
        message = f"There is no model folder `{printable(options.model, 200)}`."
        raise UsageError("unknown_model", message, _NAME_A_MODEL) from None
    if options.nf4 and not options.lora:
        raise UsageError("quantized_base", "A base in 4 bits cannot be trained itself.", "Add --lora.")
    stem = re.sub(r"[^\w.-]+", "-", Path(source).name.lower())[:100] or "run"
    return {
        "name": options.name or (f"{stem}-lora" if options.lora else stem),
        "model": {"source": source} | ({"quantization": "nf4"} if options.nf4 else {}),
        **({"adapter": {}} if options.lora else {}),
        "train": dict(options.train),
        "rounds": dict(options.rounds),
    }


def _examine(name: str, node: NodeSettings, train: TrainSettings) -> tuple["ModelOutline", "DataEstimate"]:
    tame_libraries()
    with importing():
        from p2pd.data.encoding import Encoder
        from p2pd.data.estimate import estimate
        from p2pd.data.token_survey import TokenSurvey
        from p2pd.learner.builtin.data_check import tokenizer_of
        from p2pd.learner.builtin.outline import ModelOutline
        from p2pd.learner.builtin.source import ModelSource

    source = ModelSource(name)
    outline, (tokenizer, stops) = ModelOutline(source), tokenizer_of(source)
    length = train.sequence_length if "sequence_length" in train.model_fields_set else LONGEST_ROW

    def new_survey() -> TokenSurvey:
        return TokenSurvey(tokenizer, Encoder(tokenizer, length, node.skip_bad_records, stops, None))

    return outline, estimate(training_sets(node), new_survey)


def _require_fit(options: RunOptions, given: RunFile, outline: "ModelOutline", data: "DataEstimate") -> None:
    if outline.quantization and not options.lora:
        message = f"The model is stored as {outline.quantization.upper()}, so only an adapter can be trained."
        raise UsageError("quantized_base", message, "Add --lora.")
    if outline.quantization not in (None, "nf4") and options.nf4:
        raise UsageError("already_quantized", "The model is quantised already.", "Leave --nf4 out.")
    if data.has_pairs and not options.lora:
        message = "The data holds `chosen` and `rejected` answers, which DPO compares with a frozen base."
        raise UsageError("no_reference", message, "Add --lora.")
    length, most = given.train.sequence_length, outline.positions
    if "sequence_length" in options.train and most and length > most:
        message = f"--sequence-length is {length}, past the model's {most} positions."
        raise UsageError("sequence_too_long", message, "Give less, or leave it out.")


def _total_tokens(settings: RunSettings, data: "DataEstimate") -> float | None:
    """As far as this node's data tells. Prompts fill rows too, though they are no work."""
    rounds = settings.rounds
    if not data.work:
        return rounds.work
    passes = rounds.work / data.work if rounds.work else rounds.epochs
    return passes and passes * data.tokens


def _row_length(outline: "ModelOutline", data: "DataEstimate", total: float | None, is_new: bool) -> int:
    """Long enough for every example, and on little data no longer, which leaves more steps."""
    is_little = total is not None and total < ENOUGH_STEPS * 512
    least = 64 if is_new else 128 if is_little else 512
    fitting = 1 << math.ceil(math.log2(max(least, data.longest)))
    return min(fitting, LONGEST_ROW, outline.positions or LONGEST_ROW)


def _rate(lora: bool, has_pairs: bool, is_large: bool, is_new: bool) -> float:
    if is_new:
        return 2e-3
    if has_pairs:
        return 2e-5 if is_large else 5e-5
    if lora:
        return 2e-4 if is_large else 5e-4
    return 2e-5 if is_large else 5e-5


def _described(
    table: dict[str, Any], outline: "ModelOutline", data: "DataEstimate", total: float | None
) -> RunPlan:
    from p2pd.tensors.run_files import layout_of

    settings = check_settings(table, RunFile, "The options").shared()
    train, adapter, specs = settings.train, settings.adapter, outline.trained(settings.adapter)
    values = sum(math.prod(spec.shape) for spec in specs)
    what = f"LoRA of rank {adapter.rank} on every linear layer" if adapter else "every weight"
    base = " in NF4" if table["model"].get("quantization") else ""
    step_tokens = train.batch_size * train.sequence_length
    steps = math.ceil(total / step_tokens) if total else None
    # An epoch is of every node's data, and only this node's is known.
    scope = "for this node's data" if settings.rounds.epochs else "in all"
    budget = "none; `p2pd finish` ends the run"
    if settings.rounds.unit:
        budget = f"ends at {settings.rounds.budget.text}"
    if steps and data.is_whole:
        budget += f", about {steps:,} steps {scope}"
    rows: list[tuple[str, object]] = [
        ("model", f"{table['model']['source']}, {outline.values:,} values{base}"),
        ("trained", f"{values:,} values: {what}"),
        (
            "candidate",
            f"{size_text(layout_of(specs, settings.merge.codec).plan.length)} from each node, each round",
        ),
        ("data", _data_text(data)),
        (
            "step",
            f"{train.batch_size} row(s) of {train.sequence_length} tokens, rate {train.learning_rate:g}",
        ),
        ("budget", budget),
    ]
    warnings = []
    if steps and steps < _FEW_STEPS:
        warnings.append(
            f"This budget is only about {steps} step(s) {scope}, and a round takes about ten. Give more."
        )
    if data.longest > train.sequence_length:
        warnings.append(
            f"Examples of up to {data.longest:,} tokens will be cut to {train.sequence_length:,}."
        )
    return RunPlan({name: value for name, value in table.items() if value != {}}, rows, warnings)


def _data_text(data: "DataEstimate") -> str:
    if not data.kinds:
        return "none on this node"
    about = "" if data.is_exact else "about " if data.is_whole else "over "
    kind = "preference pairs, for DPO" if data.has_pairs else "examples" if data.has_answers else "text"
    counted = f", of which {data.work:,} count as work" if data.work != data.tokens else ""
    return f"{about}{data.tokens:,} tokens of {kind} on this node{counted}"
