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
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)  # a comment in code is no heading
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_commands_and_flags_that_exist(page):
    text = page.read_text()
    for command, rest in re.findall(r"(?:`|\$ +)p2pd ([a-z]+)([^`;#|\n]*)", text):
        assert command in COMMANDS
        assert set(re.findall(r" (--[a-z-]+)", rest)) <= flags(command) | {"--help"}, command
    for target in re.findall(r"(?:`|^|\$ )make ([a-z-]+)(?:`|$| +#)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme] == []


def test_comments_and_messages_name_only_pages_that_exist():
    files = [*ROOT.glob("p2pd/**/*.py"), *ROOT.glob("configs/*.toml"), *ROOT.glob("deploy/*.*")]
    named = {
        name for file in files for name in re.findall(r"(?:docs|protocols)/[\w-]+\.md", file.read_text())
    }
    assert "docs/configuration.md" in named
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_has_each_command_with_its_flags(command):
    (row,) = re.findall(rf"^\| `p2pd {command}\b.*", REFERENCE, re.MULTILINE)
    assert [flag for flag in flags(command) - {"--home"} if flag not in row] == []


@pytest.mark.parametrize(
    "report", [messages.StatusReport, messages.PeerReport, messages.HeadReport, RunOverview]
)
def test_the_reference_has_each_field_of_a_report(report):
    assert [name for name in report.model_fields if f"`{name}`" not in REFERENCE] == []
