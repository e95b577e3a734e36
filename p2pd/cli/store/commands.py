"""`p2pd pin` and `verify`. They work with the daemon up or down."""

from dataclasses import asdict
from typing import Annotated

import typer

from p2pd.cli.common import HomeOption, JsonOption, print_json, say
from p2pd.core.errors import P2pdError
from p2pd.core.home import Home
from p2pd.core.text import short
from p2pd.store.store import Store


def pin(
    head: Annotated[str, typer.Argument(metavar="ROUND", help="A round, a head's id, or `tip`.")],
    remove: Annotated[bool, typer.Option("--remove", help="Let it be pruned again.")] = False,
    home: HomeOption = None,
) -> None:
    """Keep a head's weights on this node, whatever the disk budget."""
    with Store(Home.locate(home)) as store:
        found = store.find_head(head).head
        was_pinned = any(signed.head.id == found.id for signed in store.ledger.pinned())
        store.ledger.set_pinned(found.id, not remove)
        if not remove:
            try:
                store.head_files(found.id)  # after pinning, so that it cannot be pruned in between
            except P2pdError:
                store.ledger.set_pinned(found.id, was_pinned)
                raise
    say(f"Round {found.round} (head {short(found.id)}) is {'no longer pinned' if remove else 'pinned'}.")


def verify(json: JsonOption = False, home: HomeOption = None) -> None:
    """Re-hash the store, check the chain's signatures and rules, and recompute the heads it still can."""
    from p2pd.cli.store.verify import audit

    place = Home.locate(home)
    with Store(place) as store:
        result = audit(store, place.identity())
    if json:
        print_json({"ok": not result.problems} | asdict(result))
    else:
        say(f"Checked {result.artifacts} artifacts and {result.heads} heads; recomputed {result.recomputed}.")
        for problem in result.problems:
            say(problem)
    if result.problems:
        raise P2pdError(
            "verify_failed",
            f"Found {len(result.problems)} problem(s).",
            "A running daemon fetches damaged artifacts again. For damaged records, join in a new home.",
        )
