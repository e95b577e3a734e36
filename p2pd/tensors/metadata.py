"""The text map that every format carries: its version, the tied names, and whatever the user put there."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from p2pd.core.errors import Refusal
from p2pd.core.text import printable

VERSION_KEY = "p2pd.version"
_TIES_KEY = "p2pd.ties"
_VERSION = "1"


class Notes(NamedTuple):
    ties: dict[str, str]
    metadata: dict[str, str]


def compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"{key!r} appears twice")
        result[key] = value
    return result


def json_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise Refusal(
            "malformed",
            f"{what} is not valid JSON: {printable(str(error), 200)}.",
            "If the file is truncated or damaged, copy it again.",
        ) from None
    if not isinstance(value, dict):
        raise Refusal("malformed", f"{what} is not a JSON object.")
    return value


def text_map(value: Any, what: str) -> dict[str, str]:
    try:
        for key, text in value.items():
            str.encode(key)
            str.encode(text)
    except (AttributeError, TypeError, UnicodeEncodeError):
        raise Refusal("malformed", f"{what} must map text to text.") from None
    return dict(value)


def pack_notes(ties: Mapping[str, str], metadata: Mapping[str, str]) -> dict[str, str]:
    notes = text_map(metadata, "The metadata") | {VERSION_KEY: _VERSION}
    notes.pop(_TIES_KEY, None)
    if ties:
        notes[_TIES_KEY] = compact_json(dict(sorted(ties.items())))
    return dict(sorted(notes.items()))


def unpack_notes(value: Any) -> Notes:
    metadata = {} if value is None else text_map(value, "The metadata")
    if (version := metadata.pop(VERSION_KEY, _VERSION)) != _VERSION:
        raise Refusal(
            "unknown_version",
            f"The file has version {printable(version, 20)}, and this p2pd reads version {_VERSION}.",
            "Upgrade p2pd.",
        )
    what = "The list of tied names"
    return Notes(text_map(json_object(metadata.pop(_TIES_KEY, "{}"), what), what), metadata)
