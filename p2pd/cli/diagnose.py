"""Commands that find out why a node does not connect."""

import typer

commands = typer.Typer()
