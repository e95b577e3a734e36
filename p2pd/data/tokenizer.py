"""The tokenizer that a run trains with: choosing its chat template, and keeping both in the run's base.

The owner calls `choose_template` and `save_tokenizer` once, for the genesis. Everything after that, an export
too, takes `load_tokenizer` of the base's files.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import cached_file

from p2pd.core.errors import UsageError
from p2pd.core.text import UNDECODED, as_text, printable
from p2pd.data.chat.plain import plain_template

Templates = str | dict[str, str]  # one, or several by name

_MAX_TEMPLATE_CHARACTERS = 1 << 20
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
_STOP_FILES = ("generation_config.json", "config.json")
_NAME_A_TEMPLATE = "Name a Jinja file, a model that has a template, or one of this model's named templates."


def choose_template(tokenizer: Any, source: str | None, own: str | None = None) -> None:
    """Give `tokenizer` the run's `own` template. Else it keeps its own, or gets that of `source`."""
    if own and isinstance(tokenizer.chat_template, dict) and own in tokenizer.chat_template:
        tokenizer.chat_template = tokenizer.chat_template[own]
    elif own:
        tokenizer.chat_template = read_template(Path(own)) if Path(own).is_file() else _of_model(own)
    elif source and not tokenizer.chat_template:
        tokenizer.chat_template = _of_processor(source)


def read_template(file: Path) -> Templates:
    """From a Jinja file, or from a JSON file of a tokenizer or a processor."""
    try:
        with as_text(file.open("rb")) as stream:
            text = stream.read(_MAX_TEMPLATE_CHARACTERS + 1)
        if file.suffix.lower() == ".json":
            templates = _in_settings(json.loads(text))
        else:
            is_template = re.search(r"\{[{%]", text) and len(text) <= _MAX_TEMPLATE_CHARACTERS
            templates = text if is_template else None
    except OSError as error:
        raise _bad_template(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        templates = None
    if UNDECODED in text:
        raise _bad_template(f"{file} is not UTF-8.", "Save it as UTF-8.")
    if not templates:
        raise _bad_template(f"{file} holds no chat template.")
    return templates


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """A base has no subfolders, so named templates go into `tokenizer_config.json`."""
    templates = tokenizer.chat_template
    tokenizer.save_pretrained(folder, save_jinja_files=not isinstance(templates, dict))
    if isinstance(templates, dict) and "default" in templates:  # all that release 0.1.0 reads
        (folder / "chat_template.jinja").write_text(templates["default"], "utf-8")


def load_tokenizer(base: Mapping[str, Path]) -> Any:
    """`tokenizer.json` says all about encoding. A class named in the other files is never loaded."""
    settings = json.loads(base["tokenizer_config.json"].read_text("utf-8"))
    templates = _in_settings(settings)
    if "chat_template.jinja" in base and not isinstance(templates, dict):
        templates = base["chat_template.jinja"].read_text("utf-8")
    # A template may write any named token, such as `pad_token` or `eot_token`.
    named = {name: text for name, text in settings.items() if name.endswith("_token") and type(text) is str}
    return PreTrainedTokenizerFast(
        tokenizer_file=str(base["tokenizer.json"]),
        chat_template=templates,
        sanitize_control_tokens=settings.get("sanitize_control_tokens") is True,
        **named,
    )


def save_missing_template(base: Mapping[str, Path], folder: Path) -> None:
    """A model without a template is taught chats in the plain one, so its export needs that."""
    if not (tokenizer := load_tokenizer(base)).chat_template:
        (folder / "chat_template.jinja").write_text(plain_template(tokenizer), "utf-8")


def stop_ids(base: Mapping[str, Path]) -> list[int]:
    """The tokens at which the model ends an answer, by its own settings."""
    named = []
    for file in (base[name] for name in _STOP_FILES if name in base):
        with suppress(ValueError, AttributeError):  # transformers does without such a file too
            settings = json.loads(file.read_bytes())
            named += [settings.get("eos_token_id"), (settings.get("text_config") or {}).get("eos_token_id")]
    ids = [id_ for value in named for id_ in (value if isinstance(value, list) else [value])]
    return list(dict.fromkeys(id_ for id_ in ids if type(id_) is int))


def source_stop_ids(source: str) -> list[int]:
    return stop_ids({name: file for name in _STOP_FILES if (file := _file_of(source, name))})


def _file_of(source: str, name: str) -> Path | None:
    file = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    return Path(file) if file else None


def _of_model(name: str) -> Templates:
    try:
        templates = AutoTokenizer.from_pretrained(name, trust_remote_code=False).chat_template
    except (OSError, ValueError) as error:
        cause = printable(str(error).strip().partition("\n")[0].rstrip("."), 200)
        raise _bad_template(f"Cannot read a chat template from `{printable(name, 200)}`: {cause}.") from None
    found: Templates | None = templates or _of_processor(name)
    if not found:
        raise _bad_template(f"The model `{printable(name, 200)}` has no chat template.")
    return found


def _of_processor(source: str) -> Templates | None:
    for name in _PROCESSOR_FILES:
        file = _file_of(source, name)
        if file and (templates := _in_settings(json.loads(file.read_bytes()))):
            return templates
    return None


def _in_settings(settings: Any) -> Templates | None:
    stored = settings.get("chat_template") if isinstance(settings, dict) else None
    if isinstance(stored, list):
        stored = {each.get("name"): each.get("template") for each in stored if isinstance(each, dict)}
    if isinstance(stored, dict):
        return {name: text for name, text in stored.items() if type(name) is type(text) is str} or None
    return stored if isinstance(stored, str) else None


def _bad_template(message: str, remedy: str = _NAME_A_TEMPLATE) -> UsageError:
    return UsageError("bad_template", message, remedy)
