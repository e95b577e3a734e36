"""Reading the `P2PD_` variables of `p2pd up`. No error quotes one that may hold a secret."""

import difflib
import io
import os
import re
import shlex
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args, get_origin

from p2pd.cli.common import warn
from p2pd.cli.home.create import script_words
from p2pd.core.config import NodeSettings
from p2pd.core.config_reader import check_settings
from p2pd.core.errors import UsageError
from p2pd.core.files import expanded
from p2pd.core.invite_tokens import MAX_TOKEN_CHARS, Token
from p2pd.core.network import looks_like_token
from p2pd.core.stopping import STOP_TIMEOUT
from p2pd.core.text import as_text, printable

TOKEN = "P2PD_TOKEN"
TOKEN_FILE = "P2PD_TOKEN_FILE"
JOIN_ARGS = "P2PD_JOIN_ARGS"
INIT_ARGS = "P2PD_INIT_ARGS"
UNTIL_FINISHED = "P2PD_UNTIL_FINISHED"
_FOR_A_NEW_HOME = (TOKEN, TOKEN_FILE, JOIN_ARGS, INIT_ARGS)
# These may hold secrets, and once the home is ready neither the daemon nor a learner needs to see them.
SPENT = (*_FOR_A_NEW_HOME, "P2PD_PROXY", "P2PD_MLFLOW")

SETTINGS = {f"P2PD_{name.upper()}": name for name in NodeSettings.model_fields if name != "version"}
KNOWN = ("P2PD_HOME", STOP_TIMEOUT, UNTIL_FINISHED, *_FOR_A_NEW_HOME, *SETTINGS)

_DATA = ("data", "eval_data")
_PATHS = ("checkpoint", "tensorboard", "tls_certificate", "tls_key")
_MAY_BE_PATHS = ("model_source", "chat_template")
_SWITCHES = ("metrics", "tensorboard")  # which also take a place
_ON, _OFF = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
_QUOTED = re.compile(r"\"([^\"]*)\"|'([^']*)'")


def value_of(variable: str) -> str:
    """Empty if it is not set. `docker run --env-file` leaves quotes and a carriage return in."""
    text = os.environ.get(variable, "").strip()
    return text[1:-1].strip() if _QUOTED.fullmatch(text) else text


def is_on(variable: str) -> bool:
    text = value_of(variable).lower()
    if text and text not in (*_ON, *_OFF):
        raise UsageError("bad_setting", f"{variable} is neither on nor off.", "Set it to true or false.")
    return text in _ON


def check_names() -> None:
    """A mistyped `P2PD_DATA` would leave a rented GPU idle. Names far from ours may be another tool's."""
    unknown = sorted(name for name in os.environ if "P2PD_" in name.upper() and name not in KNOWN)
    endings = [name.removeprefix("P2PD_") for name in KNOWN]
    for name in unknown:
        ending = name.upper().strip("\ufeff ").removeprefix("P2PD_").replace("-", "_")
        if nearest := difflib.get_close_matches(ending, endings, n=1, cutoff=0.75):
            raise UsageError(
                "unknown_setting",
                f"There is no variable {printable(name, 80)}.",
                f"Did you mean P2PD_{nearest[0]}?",
            )
    if unused := [name for name in unknown if name.startswith("P2PD_")]:
        warn(f"These variables mean nothing to p2pd: {', '.join(unused)}. docs/containers.md lists its own.")


def arguments(variable: str) -> list[str]:
    try:
        return shlex.split(value_of(variable))
    except ValueError as error:
        raise UsageError(
            "bad_setting", f"{variable} cannot be split into words: {error}.", "Quote as in a shell."
        ) from None


def given_token() -> Token | None:
    """None too if its file is empty or gone, as a secret may be once it has been used."""
    text = value_of(TOKEN)
    if not text and (file := value_of(TOKEN_FILE)):
        if looks_like_token(file):
            raise UsageError("bad_token", f"{TOKEN_FILE} holds a token, not a path.", f"Use {TOKEN} for it.")
        with suppress(FileNotFoundError), expanded(file).open("rb") as stream:
            text = as_text(io.BytesIO(stream.read(4 * MAX_TOKEN_CHARS))).read()
    return Token.parse(text) if text.strip() else None


def given_settings() -> dict[str, Any]:
    """As node.toml has them."""
    table = {}
    for variable, name in SETTINGS.items():
        if text := value_of(variable):
            if looks_like_token(text):  # node.toml would keep it, and peers might be told it
                raise UsageError("bad_setting", f"{variable} holds a token.", f"That belongs in {TOKEN}.")
            table[name] = _parsed(name, text)
            _check_alone(variable, name, table[name])
            table[name] = _with_absolute_paths(name, table[name])
    return table


def _parsed(name: str, text: str) -> Any:
    annotation = NodeSettings.model_fields[name].annotation
    is_switch = name in _SWITCHES or bool in (annotation, *get_args(annotation))
    if is_switch and text.lower() in (*_ON, *_OFF):
        return text.lower() in _ON
    if text.startswith(("[", "{")):
        with suppress(tomllib.TOMLDecodeError, RecursionError):  # an IPv6 address starts so too
            return tomllib.loads(f"value = {text}")["value"]
    if name not in ("script", "data") and _takes_a_list(annotation):
        return text.replace(",", " ").split()
    return text


def _takes_a_list(annotation: Any) -> bool:
    return get_origin(annotation) is tuple or any(map(_takes_a_list, get_args(annotation)))


def _check_alone(variable: str, name: str, value: Any) -> None:
    """So that the error names the variable. How settings fit together is judged once all are known."""
    try:
        check_settings({name: value}, NodeSettings, variable)
    except UsageError as error:
        if error.reason != "bad_setting" or error.message.startswith(f"{variable}: {name}"):
            raise


def _with_absolute_paths(name: str, value: Any) -> Any:
    """node.toml's are relative to the home, and a variable's to the working folder."""
    if name == "script":
        return script_words(value if isinstance(value, str) else shlex.join(value))
    if name in _DATA:
        return _absolute_data(value)
    if name in _PATHS and isinstance(value, str):
        return str(expanded(value).absolute())
    if name in _MAY_BE_PATHS and len(value) < 256 and Path(value).exists():
        return str(Path(value).absolute())
    return value


def _absolute_data(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_absolute_data, value))
    if isinstance(value, dict):
        return value | {"path": _absolute_data(value["path"])}
    return str(expanded(value).absolute())
