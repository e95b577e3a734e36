"""`p2pd config`: commands on settings files."""

from pathlib import Path
from typing import Annotated

import typer

from p2pd.cli.common import HomeOption, say
from p2pd.cli.home.create import data_path, model_paths
from p2pd.core.config import NodeSettings, RunFile, load_settings
from p2pd.core.home import Home
from p2pd.core.scripts import script_command

commands = typer.Typer()
config = typer.Typer(help="Check settings files.", no_args_is_help=True)
commands.add_typer(config, name="config", rich_help_panel="Inspect")


@config.command(epilog="Example: p2pd config check && sudo systemctl reload p2pd")
def check(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="A run's file, or a node.toml. Default: this home's."),
    ] = None,
    home: HomeOption = None,
) -> None:
    """Check a settings file, and that the files it names are there."""
    if file and file.name != "node.toml":
        model_paths(load_settings(file, RunFile), file)
    else:
        place = Home(file.absolute().parent) if file else Home.locate(home)
        if file is None:
            place.identity()
        settings: NodeSettings = place.settings()
        for path in filter(None, (settings.data, settings.eval_data)):
            data_path(Path(path), settings)
        if settings.script:
            script_command(settings.script, place.path)
        file = place.settings_file
    say(f"{file} is valid.")
