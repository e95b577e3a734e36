"""Reading settings as people type and paste them, with errors that name the setting to change."""

import contextlib
import difflib
import io
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from p2pd.core.canonical import Record, first_problem
from p2pd.core.errors import UsageError, newer_format
from p2pd.core.text import UNDECODED, as_text, printable

SettingsT = TypeVar("SettingsT", bound=Record)

MAX_CONFIG_BYTES = 1 << 20
# Strings, to be left alone; then what pasting from a web page leaves outside them.
_PASTED = re.compile(
    r"""("{3}(?:\\.|[^\\])*?"{3}|'{3}.*?'{3}|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#[^\n]*)|\xa0|^```\w*$""",
    re.MULTILINE | re.DOTALL,
)
_WRONG_TYPE = ("int_type", "float_type", "bool_type", "literal_error")


def settings_text(path: Path) -> str:
    return _PASTED.sub(lambda match: match[1] or " ", _read_text(path))


def load_settings(path: Path, kind: type[SettingsT]) -> SettingsT:
    try:
        table = tomllib.loads(settings_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError("bad_config", f"{path} is not valid TOML: {error}.", "Correct that line.") from None
    return check_settings(table, kind, str(path))


def check_settings(table: dict[str, Any], kind: type[SettingsT], origin: str) -> SettingsT:
    try:
        return kind.model_validate(_as_meant(_with_tuples(table), kind))
    except ValidationError as error:
        refuse_if_newer(error, origin)
        # A mistyped name also makes the intended one missing, so the typo is the better message.
        for problem in error.errors():
            if problem["type"] == "extra_forbidden":
                name = ".".join(
                    part for part in problem["loc"] if isinstance(part, str) and part != "[tables]"
                )
                message = f"{origin} has an unknown setting `{printable(name, 80)}`."
                raise UsageError("unknown_setting", message, _hint(name, kind)) from None
        raise UsageError(
            "bad_setting", f"{origin}: {first_problem(error)}.", "docs/configuration.md lists every setting."
        ) from None


def refuse_if_newer(error: ValidationError, origin: str) -> None:
    """A newer format breaks other rules too, and those would give the wrong advice."""
    for problem in error.errors():
        version = problem["input"]
        is_other_version = problem["loc"] == ("version",) and problem["type"] == "literal_error"
        if is_other_version and type(version) is int and version > 1:
            raise newer_format(origin, version, 1) from None


def _as_meant(table: dict[str, Any], kind: type[Record]) -> dict[str, Any]:
    """Take a number or a truth value in quotes, and a keyword in capitals, where nothing else would do."""
    try:
        kind.model_validate(table)
    except ValidationError as error:
        for problem in error.errors():
            if problem["type"] not in _WRONG_TYPE or not problem["loc"]:
                continue
            *tables, name = problem["loc"]
            inner: Any = table
            for part in tables:
                inner = inner.get(part) if isinstance(inner, dict) else None
            if isinstance(inner, dict) and isinstance(text := inner.get(name), str):
                inner[name] = text = text.strip().lower()
                if re.fullmatch(r"true|false|[-+0-9._e]{1,40}", text):
                    with contextlib.suppress(tomllib.TOMLDecodeError):
                        inner[name] = tomllib.loads(f"value = {text}")["value"]
    return table


def setting_names(kind: type[Record], prefix: str = "") -> list[str]:
    """Every table and setting, dotted."""
    names = []
    for name, field in kind.model_fields.items():
        names.append(prefix + name)
        for table in _tables_in(field.annotation):
            names += setting_names(table, f"{prefix}{name}.")
    return names


def _tables_in(annotation: Any) -> list[type[Record]]:
    if isinstance(annotation, type) and issubclass(annotation, Record):
        return [annotation]
    return [table for inner in get_args(annotation) for table in _tables_in(inner)]


def _hint(name: str, kind: type[Record]) -> str:
    known = setting_names(kind)
    table, _, leaf = name.lower().replace("-", "_").rpartition(".")
    by_leaf = {other.rpartition(".")[2]: other for other in known}
    siblings = {other.rpartition(".")[2]: other for other in known if other.rpartition(".")[0] == table}
    by_leaf |= siblings
    if nearest := difflib.get_close_matches(leaf, by_leaf, n=1):
        return f"Did you mean `{by_leaf[nearest[0]]}`?"
    return f"The settings there are: {', '.join(siblings)}."


def _with_tuples(value: Any) -> Any:
    """A copy, with the tuples that records take in place of lists."""
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(_with_tuples(item) for item in value) if isinstance(value, list) else value


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UsageError("bad_config", f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise UsageError("bad_config", f"{path} is larger than 1 MiB.", "Name a TOML settings file.")
    text = as_text(io.BytesIO(data)).read()
    if UNDECODED in text:
        line = text.count("\n", 0, text.index(UNDECODED)) + 1
        raise UsageError("bad_config", f"{path}, line {line}, is not UTF-8.", "Save it as UTF-8.")
    return text
