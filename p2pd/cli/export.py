"""Commands that take a trained model out of a home."""

import typer

commands = typer.Typer()
