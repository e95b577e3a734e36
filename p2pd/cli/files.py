"""Commands on tensor files, which need no daemon."""

import typer

commands = typer.Typer()
