"""Commands that admit and remove members."""

import typer

commands = typer.Typer()
