"""`p2pd demo`: a real swarm on this machine, with a death and a late arrival on the way."""

from pathlib import Path
from typing import Annotated

import typer

commands = typer.Typer()


@commands.command(rich_help_panel="Start")
def demo(
    model: Annotated[str, typer.Option(metavar="SOURCE", help='A hub id, a folder or "tiny".')] = "tiny",
    lora: Annotated[bool, typer.Option("--lora", help="Train a LoRA adapter, not every weight.")] = False,
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Text to share out. Default: Python's own manual.")
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=3, metavar="N", help="Default: 15, or 8 for a real model.")
    ] = None,
    window: Annotated[
        str | None, typer.Option(metavar="TIME", help="Default: 2.5s, or 30s for a real model.")
    ] = None,
    home: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the nodes' homes and logs in this new folder.")
    ] = None,
) -> None:
    """Train a small model in a swarm of daemons on this machine."""
    from p2pd.cli.demo.story import Plan, play

    tiny = model == "tiny"
    play(Plan(model, lora, data, rounds or (15 if tiny else 8), window or ("2.5s" if tiny else "30s")), home)
