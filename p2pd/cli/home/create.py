"""Writing a new home. Everything is checked first, and a used home is never touched."""

import os
from pathlib import Path
from typing import Any

import tomli_w

from p2pd.cli.common import warn
from p2pd.cli.data_options import HUB_ID, template_path
from p2pd.cli.home.ownership import hand_to_owner, make_folder, unreadable_warnings
from p2pd.core.config import DataSettings, NodeSettings, RunFile
from p2pd.core.config_reader import check_settings
from p2pd.core.errors import UsageError
from p2pd.core.file_system import check_file_system
from p2pd.core.files import expanded, write_atomically
from p2pd.core.home import Home, Identity
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from p2pd.core.learning import require_reference
from p2pd.core.manifest import Manifest, RunSettings
from p2pd.core.scripts import script_command
from p2pd.core.training_packages import require_training_packages
from p2pd.data.dataset import Dataset
from p2pd.data.files import find
from p2pd.data.mixing import every_dataset, held_out_sets
from p2pd.store.store import Store

_HEADER = (
    "# This node's own settings, listed in docs/configuration.md. SIGHUP makes the daemon reload them.\n"
)


def data_path(path: Path, settings: DataSettings) -> str:
    """Absolute, once its start has been read without fault."""
    pattern = str(expanded(path).absolute())
    Dataset(pattern, settings).check()
    return pattern


def data_setting(
    paths: list[Path], shares: list[float], settings: DataSettings
) -> str | list[dict[str, Any]]:
    """One path, or a table for each of several."""
    if shares and len(shares) != len(paths):
        raise UsageError(
            "bad_setting",
            f"--share is given {len(shares)} time(s), and --data {len(paths)}.",
            "Give each dataset a share, in the same order, or none.",
        )
    tables: list[dict[str, Any]] = [{"path": data_path(path, settings)} for path in paths]
    for table, share in zip(tables, shares, strict=False):
        table["share"] = share
    return tables[0]["path"] if len(tables) == 1 else tables


def script_words(script: str) -> list[str]:
    """A script runs in the home, so the files that it names here become absolute."""
    words = check_settings({"script": script}, NodeSettings, "The options").script
    if words:
        script_command(words, Path.cwd())
    return [
        str(Path(word).absolute()) if len(word) < 256 and Path(word).is_file() else word for word in words
    ]


def source_path(source: str, run_file: Path, *, hub: bool) -> str:
    """A path in `run.toml` is tried beside that file, then in the working folder."""
    if hub and source == "tiny":
        return source
    for folder in (run_file.parent, Path.cwd()):
        if (path := folder / expanded(source)).exists():
            return str(path.resolve())
    if hub and HUB_ID.fullmatch(source):
        return source
    remedy = 'Set `source` to a hub id, a folder or "tiny".' if hub else "Correct `checkpoint`."
    raise UsageError("unknown_model", f"{run_file} names `{source}`, which does not exist.", remedy)


def model_paths(settings: RunFile, run_file: Path) -> dict[str, str]:
    """The `model_source`, `checkpoint` and `chat_template` of the founder's `node.toml`."""
    if (model := settings.model) is None:
        return {}
    paths = {"model_source": source_path(model.source, run_file, hub=True)}
    if model.chat_template:
        paths["chat_template"] = template_path(model.chat_template, run_file.parent)
    if model.checkpoint:
        paths["checkpoint"] = source_path(model.checkpoint, run_file, hub=False)
        # Once the run is founded, it is too late to add the table.
        if settings.adapter is None and Path(paths["checkpoint"], "adapter_config.json").exists():
            raise UsageError(
                "bad_checkpoint",
                f"`{model.checkpoint}` is a PEFT adapter, and {run_file} has no [adapter] table.",
                "Add one with that adapter's settings, or name the result of `p2pd export --merged`.",
            )
    return paths


def require_held_out(node: NodeSettings, run: RunSettings, what: str) -> None:
    """For what the founder's node decides by its own held-out loss. A script may measure one as it likes."""
    if run.model and not node.script and not (node.data and held_out_sets(node)):
        raise UsageError(
            "no_eval_loss",
            f"{what} needs a held-out loss, and this node measures none.",
            "Give it data with --eval-data or --eval-split, or `eval_data` or `eval_split` in node.toml.",
        )


def require_unused(home: Home) -> tuple[Path, ...]:
    """Returns the files that would show that it is used."""
    keys = (home.node_key_file, home.owner_key_file)
    files = (home.identity_file, *keys, home.ledger_file, home.settings_file)
    if home.path.exists() and not os.access(home.path, os.W_OK | os.X_OK):
        raise UsageError(
            "home_unreadable", f"You may not write to {home.path}.", "Use sudo, or name another with --home."
        )
    if used := next((path for path in files if path.exists()), None):
        more = " `p2pd next` queues another run for its members." if home.owner_key_file.exists() else ""
        raise UsageError(
            "home_in_use",
            f"{home.path} is already in use: it holds {used.name}.",
            f"Name another folder with --home. Nothing was changed.{more}",
        )
    return files


def create(
    home: Home, token: Token, table: dict[str, Any], founding: tuple[Key, Manifest] | None = None
) -> str:
    """Returns the new node's peer id."""
    settings = check_settings(table, NodeSettings, "The options")
    if settings.data or settings.model_source:
        require_training_packages()
    files = require_unused(home)
    notices = []
    for dataset in every_dataset(settings):
        if dataset.check().pairs and founding:
            require_reference(founding[1].settings.adapter, dataset.pattern)
        notices += dataset.notices(lambda _: True)  # only the template can tell which of a message's it uses
    key = Key.generate()
    identity = Identity(owner=token.owner, founder=founding is not None, credential=token.enrol(key.public))
    shown = settings.model_dump(include=settings.model_fields_set | {"version", "listen", "bootstrap"})
    make_folder(home)
    check_file_system(home.path)
    home.node_key_file.touch(mode=0o600, exist_ok=False)  # of two commands that race, one stops here
    try:
        key.save(home.node_key_file)
        mode = 0o640 if settings.proxy else 0o666  # it may hold a password
        write_atomically(home.settings_file, (_HEADER + tomli_w.dumps(shown)).encode(), mode)
        with Store(home, key.public, token.protocol) as store:
            if founding:
                owner_key, manifest = founding
                owner_key.save(home.owner_key_file)
                store.ledger.set_fact("manifest", manifest)
        home.lock_file.touch(mode=0o660)
        write_atomically(home.identity_file, identity.model_dump_json(indent=2).encode() + b"\n")
        made = (*files, home.lock_file, home.store_folder, *home.store_folder.iterdir())
        hand_to_owner(home, [path for path in made if path.exists()])
    except BaseException:
        for path in files:
            path.unlink(missing_ok=True)
        raise
    patterns = [*(each.path for each in settings.datasets), settings.eval_data]
    data = (str(find(pattern)[0][0]) for pattern in patterns if pattern)
    named = (*data, *settings.script, settings.model_source, settings.checkpoint, settings.chat_template)
    notices += unreadable_warnings(home, [path for path in named if path and path.startswith("/")])
    for warning in dict.fromkeys(notices):
        warn(warning)
    return key.public
