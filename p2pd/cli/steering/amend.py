"""`p2pd amend` and `rollback`, by which the owner changes a run for every peer."""

from pathlib import Path
from typing import Annotated, Any

import typer

from p2pd.cli.common import HomeOption, OwnerKeyOption, say, time_option
from p2pd.control.client import Client
from p2pd.control.messages import Done, SubmitAmendment
from p2pd.core.config import check_settings
from p2pd.core.errors import DaemonDownError, UsageError
from p2pd.core.home import Home
from p2pd.core.lock import locked
from p2pd.core.records import Amendment, SignedAmendment, SignedHead
from p2pd.core.text import short
from p2pd.store.amendments import commit, verify
from p2pd.store.store import Store


def submit(
    home: Home, owner_key_path: Path | None, *, back_to: str | None = None, **changes: Any
) -> Amendment:
    """Sign the next amendment and spread it. With the daemon down, it spreads at the next start."""
    owner, identity = home.owner_key(owner_key_path), home.identity()
    with Store(home) as store:
        earlier, tip = store.ledger.amendments(), store.ledger.tip()
        number, rollback = len(earlier) + 1, None
        if back_to is not None:
            target = store.head_files(back_to).signed
            epoch = 1 + len([signed for signed in earlier if signed.amendment.rollback])
            head = target.head.replace(epoch=epoch, amendments=number, momentum=None)
            rollback = SignedHead.sign(head, home.node_key(), identity.credential, target.candidates)
            changes["rollback"] = head.id
        if tip and changes.get("count") and changes["count"] < tip.signed.head.round:
            raise UsageError(
                "count_passed",
                f"The run is at round {tip.signed.head.round}, past {changes['count']}.",
                "Give a later round, or go back with `p2pd rollback`.",
            )
        fields = {"run": identity.run, "number": number, "after": tip.signed.head.id if tip else identity.run}
        amendment = check_settings(fields | changes, Amendment, "The amendment")
        signed = SignedAmendment(amendment=amendment, signature=owner.sign(amendment.id))
        try:
            client = Client(home)
        except DaemonDownError:
            verify(store, signed, rollback)
            with locked(home):
                commit(store, signed, rollback)
            say("The daemon is not running, so peers learn of this when it next starts.")
        else:
            with client:
                client.call(SubmitAmendment(amendment=signed, rollback=rollback), Done)
    return amendment


def amend(
    count: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The round at which the run ends.")
    ] = None,
    window: Annotated[str | None, time_option(help="Training time per round, as in 90s.")] = None,
    min_peers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Authors that a head needs.")
    ] = None,
    owner_key: OwnerKeyOption = None,
    home: HomeOption = None,
) -> None:
    """Change the round settings for every peer. Only the owner can."""
    given = {"count": count, "window": window, "min_peers": min_peers}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if not changes:
        raise UsageError("nothing_to_amend", "Nothing to change.", "Give --count, --window or --min-peers.")
    amendment = submit(Home.locate(home), owner_key, **changes)
    changed = ", ".join(f"{name} is {value}" for name, value in changes.items())
    say(f"Amendment {amendment.number}: {changed}.")


def rollback(
    head: Annotated[
        str, typer.Argument(metavar="ROUND", help="A round, or a head's id. This node must hold it.")
    ],
    owner_key: OwnerKeyOption = None,
    home: HomeOption = None,
) -> None:
    """Put every peer back on an earlier head, and train on from there. Only the owner can."""
    amendment = submit(Home.locate(home), owner_key, back_to=head)
    assert amendment.rollback
    source = f"round {head}" if head.isdigit() else head
    say(f"Amendment {amendment.number}: the run goes on from {source}, as head {short(amendment.rollback)}.")
