"""Commands that admit and remove members."""

import time
from typing import Annotated

import typer

from p2pd.cli.common import HomeOption, OwnerKeyOption, warn
from p2pd.core.errors import UsageError

commands = typer.Typer()

MAX_LIFETIME_S = 3650 * 86400


@commands.command()
def invite(
    home: HomeOption = None,
    name: Annotated[
        str | None, typer.Option(help="Who it is for. `p2pd invites` shows it, and `p2pd revoke` takes it.")
    ] = None,
    expires: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="How long it can be used to join, such as 12h or 7d. Members stay."
        ),
    ] = None,
    bootstrap: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADDRESS", help="A peer for the token to name, instead of this node and its own."
        ),
    ] = None,
    owner_key: OwnerKeyOption = None,
) -> None:
    """Print a token that lets machines join this run. Keep it secret."""
    from p2pd.cli import roster
    from p2pd.core.home import Home
    from p2pd.core.network import Address
    from p2pd.core.tokens import Token
    from p2pd.net.addresses import LISTENING_FACT, Listening, last_known
    from p2pd.store.store import Store

    place = Home.locate(home)
    identity, settings, key = place.identity(), place.settings(), place.owner_key(owner_key)
    expires_at = None if expires is None else round(time.time() + _lifetime_s(expires))
    with Store(place) as store:
        own = last_known(settings, store.ledger.fact(LISTENING_FACT, Listening))
        # The bootstrap peers come first: a node that has some may well be behind NAT.
        addresses = bootstrap or [*settings.bootstrap, *(str(each.of(identity.peer_id)) for each in own)]
        token = Token.issue(key, identity.run, addresses, name, expires_at)
        roster.record_invite(place, store.ledger, token.grant)
    if not token.bootstrap:
        warn(
            "The token names no address, since this node's is not known yet. Start the daemon and invite "
            "again, or give `p2pd join` one with --bootstrap."
        )
    elif all(Address.parse(each).is_loopback for each in token.bootstrap):
        warn(
            "The token names only loopback addresses, so it works on this machine alone. For others, set "
            "`listen` or `announce` in node.toml, and invite again."
        )
    print(token.text())


def _lifetime_s(text: str) -> float:
    from p2pd.core.units import seconds

    try:
        lifetime_s = seconds(text)
    except ValueError:
        lifetime_s = 0
    # A bare number is more likely days or hours than the seconds that it would be read as.
    if not 1 <= lifetime_s <= MAX_LIFETIME_S or text.strip()[-1].isdigit():
        raise UsageError(
            "bad_expiry",
            f"--expires {text} is not a duration between a second and ten years.",
            "Write a number and a unit, such as 30m, 12h or 7d.",
        )
    return lifetime_s
