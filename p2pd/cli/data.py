"""`p2pd data`: reading data as training would."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from p2pd.cli.common import JsonOption, print_json, warn
from p2pd.cli.data_options import (
    HUB_ID,
    EncodingOption,
    FieldOption,
    SkipBadOption,
    reading_table,
    template_path,
)
from p2pd.cli.data_report import print_survey
from p2pd.core.config import DataSettings
from p2pd.core.config_reader import check_settings
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.files import expanded
from p2pd.core.learning import TrainSettings
from p2pd.core.startup import importing
from p2pd.core.text import printable
from p2pd.data.dataset import Dataset
from p2pd.data.survey import survey
from p2pd.learner.libraries import tame_libraries

if TYPE_CHECKING:
    from p2pd.data.token_survey import TokenSurvey

_NAME_A_MODEL = (
    "Give --model a hub id, or a folder with a tokenizer. A private or gated model needs $HF_TOKEN."
)


def _template_arguments(given: list[str]) -> dict[str, Any]:
    arguments = {}
    for each in given:
        name, equals, text = each.partition("=")
        if not equals:
            shown = printable(each, 80)
            raise UsageError("bad_setting", f"--template-arg `{shown}` has no value.", "Write NAME=VALUE.")
        arguments[name.strip()] = text
        with suppress(ValueError, RecursionError):
            arguments[name.strip()] = json.loads(text.lower() if text.lower() in ("true", "false") else text)
    return arguments


def _token_survey(model: str, template: str | None, train: TrainSettings, skip_bad: bool) -> "TokenSurvey":
    if model != "tiny" and (folder := expanded(model)).is_dir():
        model = str(folder.resolve())
    elif not HUB_ID.fullmatch(model):
        raise UsageError(
            "unknown_model", f"There is no model folder `{printable(model, 200)}`.", _NAME_A_MODEL
        )
    template = template and template_path(template, Path.cwd())
    tame_libraries()
    with importing():
        from p2pd.data.encoding import Encoder
        from p2pd.data.token_survey import TokenSurvey
        from p2pd.learner.builtin.data_check import tokenizer_of
        from p2pd.learner.builtin.source import ModelSource

    try:
        tokenizer, stops = tokenizer_of(ModelSource(model, template))
    except P2pdError as error:
        if error.reason == "bad_template":
            raise
        raise type(error)(error.reason, error.message, _NAME_A_MODEL) from None  # there is no node.toml here
    return TokenSurvey(
        tokenizer, Encoder(tokenizer, train.sequence_length, skip_bad, stops, train.template_arguments)
    )


def data(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, a folder or a quoted pattern.")],
    field: FieldOption = None,
    skip_bad: SkipBadOption = False,
    encoding: EncodingOption = None,
    samples: Annotated[int, typer.Option(min=0, max=1000, metavar="N", help="Examples to show.")] = 3,
    json: JsonOption = False,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", metavar="MODEL", help="Show this model's tokens, and which count. Needs no weights."
        ),
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(metavar="FILE", help="With --model: a template in place of its own.")
    ] = None,
    template_arg: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="With --model: as in enable_thinking=false. Repeatable."),
    ] = None,
    sequence_length: Annotated[
        int | None, typer.Option(metavar="N", help="With --model: the run's. Default: 512.")
    ] = None,
) -> None:
    """Read data as training would, check every record, and show what it holds. Needs no home."""
    settings = check_settings(reading_table(field, skip_bad, encoding), DataSettings, "The options")
    dataset = Dataset(str(expanded(path)), settings)
    given = {
        "sequence_length": sequence_length,
        "template_arguments": _template_arguments(template_arg or []) or None,
    }
    train = {name: value for name, value in given.items() if value is not None}
    tokens = None
    if model is not None:
        dataset.check()  # before the slow imports
        tokens = _token_survey(
            model, chat_template, check_settings(train, TrainSettings, "The options"), skip_bad
        )
    elif train or chat_template:
        raise UsageError(
            "bad_setting",
            "--chat-template, --template-arg and --sequence-length need a model.",
            _NAME_A_MODEL,
        )
    report = survey(dataset, samples, tokens)
    if json:
        print_json(report)
    else:
        print_survey(report)
    for warning in report.get("warnings", ()):
        warn(warning)
