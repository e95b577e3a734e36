"""Keeping node.toml in step with the environment, so that the daemon and every command read the same."""

import stat
from collections.abc import Sequence
from typing import Any

import tomlkit

from p2pd.cli.common import say, warn
from p2pd.cli.container.providers import outside_addresses
from p2pd.core.config import NodeSettings
from p2pd.core.config_reader import check_settings, settings_text
from p2pd.core.errors import UsageError
from p2pd.core.files import write_atomically
from p2pd.core.home import Home
from p2pd.core.network import parse_address
from p2pd.core.redaction import may_hold_secret

# After each setting that came from there, so that it can go again with its variable.
_MARK = "# from the environment of `p2pd up`"
_MAX_BOOTSTRAP = 64


def apply_settings(home: Home, given: dict[str, Any], from_token: Sequence[str]) -> None:
    """The rest of the file stays as it is, with its comments."""
    file, old_text = home.settings_file, settings_text(home.settings_file)
    try:
        document = tomlkit.parse(old_text)
    except tomlkit.exceptions.TOMLKitError as error:
        raise UsageError("bad_config", f"{file} is not valid TOML: {error}.", "Correct that line.") from None
    old, given = document.unwrap(), dict(given)
    marked = [key.key for key, item in document.body if key and item.trivia.comment == _MARK]
    # A peer's old address may be the only one that works, so this list only grows.
    peers = [parse_address(address, peer=True) for address in (*given.pop("bootstrap", ()), *from_token)]
    table = {name: value for name, value in old.items() if name not in marked} | given
    settings = check_settings(table, NodeSettings, f"{file}, with the P2PD_ variables")
    outside = [] if "announce" in given else outside_addresses(settings.listen, warns=not settings.announce)
    if outside and not settings.announce:
        given["announce"] = outside
        say(f"Peers reach this container at {', '.join(outside)}.")
    elif outside and not set(outside) & set(settings.announce):
        warn(
            f"This container is now at {', '.join(outside)}, and `announce` in {file} names another place."
            " If that is out of date, remove the line, and every start finds the address."
        )

    for name in marked:
        if name not in given:
            del document[name]
    for name, value in given.items():
        if name not in marked or old[name] != value:
            document.pop(name, None)
            document[name] = _inline(value).comment(_MARK)
    if new_peers := [address for address in dict.fromkeys(peers) if address not in settings.bootstrap]:
        document["bootstrap"] = [*new_peers, *settings.bootstrap][:_MAX_BOOTSTRAP]

    if (text := tomlkit.dumps(document)) != old_text:
        mode = 0o600 if may_hold_secret(text) else stat.S_IMODE(file.stat().st_mode)
        write_atomically(file, text.encode(), mode)
        new = document.unwrap()
        if changed := [name for name in old | new if old.get(name) != new.get(name)]:
            say(f"The environment changes {', '.join(changed)} in {file}.")


def _inline(value: Any) -> tomlkit.items.Item:
    """On one line, which the mark can follow."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({name: _inline(each) for name, each in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    item: tomlkit.items.Item = tomlkit.item(value)
    return item
