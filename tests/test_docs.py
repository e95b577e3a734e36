"""The manual names only what exists, and every command."""

import re

import pytest
import typer

from p2pd.cli.main import app
from p2pd.cli.runs.overview import RunOverview
from p2pd.control import messages
from tests.harness import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("protocols/*.md"))]
COMMANDS = typer.main.get_command(app).commands
REFERENCE = (ROOT / "docs/commands.md").read_text()


def flags(command):
    return {flag for option in COMMANDS[command].params for flag in option.opts if flag.startswith("-")}


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_commands_flags_and_places_that_exist(page):
    text = page.read_text()
    for command, rest in re.findall(r"(?:`|\$ +)p2pd ([a-z]+)([^`;#|\n]*)", text):
        assert command in COMMANDS
        assert set(re.findall(r" (--[a-z-]+)", rest)) <= flags(command) | {"--help"}, command
    for target in re.findall(r"(?:`|^|\$ )make ([a-z-]+)(?:`|$| +#)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_has_each_command_with_its_flags(command):
    (row,) = re.findall(rf"^\| `p2pd {command}\b.*", REFERENCE, re.MULTILINE)
    assert [flag for flag in flags(command) - {"--home"} if flag not in row] == []


@pytest.mark.parametrize(
    "report", [messages.StatusReport, messages.PeerReport, messages.HeadReport, RunOverview]
)
def test_the_reference_has_each_field_of_a_report(report):
    assert [name for name in report.model_fields if f"`{name}`" not in REFERENCE] == []
