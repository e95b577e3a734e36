"""The options that say how data is read, and which chat template writes it."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from p2pd.core.errors import UsageError
from p2pd.core.files import expanded
from p2pd.core.text import printable

FieldOption = Annotated[
    list[str] | None,
    typer.Option(metavar="ROLE=NAME", help="Which field to learn from, as in text=body. Repeatable."),
]
SkipBadOption = Annotated[bool, typer.Option("--skip-bad", help="Skip and count broken records.")]
EncodingOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="For files that are not Unicode, as in cp1252.")
]

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def reading_table(field: list[str] | None, skip_bad: bool, encoding: str | None) -> dict[str, Any]:
    """These options as node.toml has them."""
    fields = {}
    for each in field or ():
        role, equals, name = each.partition("=")
        role, name = (role.strip().lower(), name) if equals else ("text", each)
        if role in fields:
            raise UsageError("bad_setting", f"--field names `{role}` twice.", "Give each role one field.")
        fields[role] = name
    table = {"data_fields": fields, "skip_bad_records": skip_bad, "data_encoding": encoding}
    return {name: value for name, value in table.items() if value}


def template_path(name: str, folder: Path) -> str:
    """A file or a folder, tried in `folder` and then in the working one. Else a hub id, or a name."""
    for path in (folder / expanded(name), Path.cwd() / expanded(name)):
        if len(name) < 256 and path.exists():
            return str(path.resolve())
    if HUB_ID.fullmatch(name) and not name.lower().endswith((".jinja", ".j2", ".json", ".txt")):
        return name
    raise UsageError(
        "bad_template",
        f"The chat template `{printable(name, 80)}` does not exist.",
        "Save it to a file and name that, or name a model that has it.",
    )
