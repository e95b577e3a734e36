"""`p2pd invite`, `invites` and `revoke`."""

import time
from typing import Annotated, Any

import typer

from p2pd.cli.common import (
    HomeOption,
    JsonOption,
    OwnerKeyOption,
    address_option,
    print_json,
    print_table,
    read_token,
    say,
    warn,
)
from p2pd.cli.members import roster
from p2pd.cli.members.roster import Invite
from p2pd.cli.steering.amend import submit
from p2pd.core.errors import UsageError
from p2pd.core.home import Home, Identity
from p2pd.core.invite_tokens import Token
from p2pd.core.membership import Revocations, time_text
from p2pd.core.network import Address, looks_like_token
from p2pd.core.text import short
from p2pd.core.units import seconds
from p2pd.store.ledger import no_manifest
from p2pd.store.store import Store

MAX_LIFETIME_S = 3650 * 86400


def invite(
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
        address_option(help="A peer for the token to name, instead of this node and its own."),
    ] = None,
    owner_key: OwnerKeyOption = None,
    home: HomeOption = None,
) -> None:
    """Print a token that lets machines join this run. Keep it secret."""
    from p2pd.net.peers.own_addresses import LISTENING_FACT, Listening, last_known

    place = Home.locate(home)
    identity, settings, key = place.identity(), place.settings(), place.owner_key(owner_key)
    expires_at = None if expires is None else round(time.time() + _lifetime_s(expires))
    with Store(place) as store:
        own = last_known(settings, store.ledger.fact(LISTENING_FACT, Listening))
        # The bootstrap peers come first: a node that has some may well be behind NAT.
        addresses = bootstrap or [*settings.bootstrap, *(str(each.of(identity.peer_id)) for each in own)]
        if (manifest := store.ledger.manifest()) is None:
            raise no_manifest()
        token = Token.issue(key, identity.run, addresses, name, expires_at, manifest.version)
        roster.record_invite(place, store.ledger, token.grant)
    web = [each for each in map(Address.parse, addresses) if each.web]
    if web and token.protocol == 1:
        warn(
            "A token of protocol 1 cannot name a WebSocket address, since release 0.1.0 must read it. "
            f"To use one, give `p2pd join` --bootstrap {web[0].place}/p2p/{web[0].peer_id}"
        )
    elif not token.bootstrap:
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


def invites(json: JsonOption = False, home: HomeOption = None) -> None:
    """List the invites that this node issued or has seen, and who joined with each."""
    place = Home.locate(home)
    with Store(place) as store:
        known, revoked = roster.invites(place.identity(), store.ledger), store.ledger.revocations()
    if json:
        print_json([_record(each, revoked) for each in known])
    else:
        print_table(
            ("INVITE", "NAME", "STATE", "EXPIRES", "MEMBERS"), (_row(each, revoked) for each in known)
        )


def _record(invite: Invite, revoked: Revocations) -> dict[str, Any]:
    grant, state = invite.grant, invite.state(revoked)
    shut_out = invite.members if state == "revoked" else revoked.peers
    return {
        "id": grant.id,
        "name": grant.name,
        "state": state,
        "issued_at": invite.issued_at,
        "expires_at": grant.expires_at,
        "members": [{"peer_id": peer, "revoked": peer in shut_out} for peer in invite.members],
    }


def _row(invite: Invite, revoked: Revocations) -> tuple[object, ...]:
    grant = invite.grant
    expires = "never" if grant.expires_at is None else time_text(grant.expires_at)
    members = (f"{short(peer)}(revoked)" if peer in revoked.peers else short(peer) for peer in invite.members)
    return short(grant.id), grant.name, invite.state(revoked), expires, " ".join(members) or None


def revoke(
    who: Annotated[
        str,
        typer.Argument(
            metavar="INVITE|PEER",
            help="An invite's name, id or token (- reads stdin), or a peer id or its end.",
        ),
    ],
    owner_key: OwnerKeyOption = None,
    home: HomeOption = None,
) -> None:
    """Shut out one peer, or an invite with all who joined by it, for good. Only the owner can."""
    place = Home.locate(home)
    identity = place.identity()
    place.owner_key(owner_key)  # that is the better message, whatever else is wrong
    with Store(place) as store:
        known, revoked = roster.invites(identity, store.ledger), store.ledger.revocations()
    target = _invite_of(who, identity, known) or roster.find(who, known, revoked)
    if isinstance(target, Invite):
        label, members = f"invite {target.label}", target.members
        is_revoked = target.grant.id in revoked.grants
    else:
        label, members = f"peer {target}", [target]
        is_revoked = target in revoked.peers
    if identity.peer_id in members:
        raise UsageError(
            "own_membership",
            f"Revoking {label} would shut out this very node, before it could tell the others.",
            "Run it on another member, naming the owner's key with --owner-key.",
        )
    if is_revoked:
        say(f"Nothing to do: {label} is revoked already.")
    elif isinstance(target, Invite):
        submit(place, owner_key, revoke_grant=target.grant.id)
        say(f"Revoked {label}" + (f", and with it {', '.join(map(short, members))}." if members else "."))
    else:
        submit(place, owner_key, revoke_peer=target)
        say(f"Revoked {label}.")
        for each in known:
            if target in each.members and each.state(revoked) == "open":
                warn(
                    "If it still has its token, it can join again as a new node. To prevent that, run "
                    f"`p2pd revoke {short(each.grant.id)}`, which shuts out all who used the token."
                )


def _invite_of(text: str, identity: Identity, known: list[Invite]) -> Invite | None:
    """The invite, if the text is a token."""
    if text != "-" and not looks_like_token(text):
        return None
    grant = read_token(text).grant
    if grant.run != identity.run:
        raise UsageError("wrong_run", "The token is for another run.", "Name that run's home with --home.")
    return next((each for each in known if each.grant == grant), Invite(grant))
