"""`p2pd amend` and `rollback`, by which the owner changes a run for every peer."""

from pathlib import Path
from typing import Annotated, Any

import typer

from p2pd.cli.common import HomeOption, OwnerKeyOption, say, time_option, warn
from p2pd.cli.home.create import require_held_out
from p2pd.control.client import Client
from p2pd.control.messages import Done, SubmitAmendment
from p2pd.core.budget import Budget
from p2pd.core.config_reader import check_settings
from p2pd.core.errors import DaemonDownError, UsageError
from p2pd.core.home import Home
from p2pd.core.lock import locked
from p2pd.core.records import Amendment, SignedAmendment, SignedHead
from p2pd.core.text import short
from p2pd.rounds.amendment_tree import AmendmentTree, next_place
from p2pd.rounds.rules import Rules
from p2pd.store.amendments import commit, verify
from p2pd.store.ledger import no_manifest
from p2pd.store.store import Store

_IDLE_ROUNDS = 3


def submit(
    home: Home, owner_key_path: Path | None, *, back_to: str | None = None, **changes: Any
) -> Amendment:
    """Sign the next amendment and spread it. With the daemon down, it spreads at the next start."""
    owner, identity = home.owner_key(owner_key_path), home.identity()
    with Store(home) as store:
        manifest, tip = store.ledger.manifest(), store.ledger.tip()
        if manifest is None:
            raise no_manifest()
        if (current := store.runs.listed().current_run).number > manifest.number:
            message = (
                f"The owner has gone on to {current.label}, so the one that this node is in cannot change."
            )
            raise UsageError("run_ended", message, "Go on with `p2pd next`, and try again.")
        rules = AmendmentTree(manifest, (each.amendment for each in store.ledger.amendments())).senior
        number, rollback = rules.amendments + 1, None
        if back_to is not None:
            target = store.head_files(back_to).signed
            head = target.head.reopened(len(rules.rollbacks) + 1, number)
            rollback = SignedHead.sign(head, home.node_key(), identity.credential, target.candidates)
            changes["rollback"] = head.id
        fields = next_place(manifest, rules, tip.signed.head if tip else None)
        amendment = check_settings(fields | changes, Amendment, "The amendment")
        if tip and amendment.unit:
            _check_budget(rules.amended(amendment), tip.signed)
        if amendment.patience and identity.founder:
            require_held_out(home.settings(), manifest.settings, "--patience")
        if amendment.learning_rate and manifest.settings.model is None:
            warn("This run's scripts set their own rate. They follow this one only by `swarm.learning_rate`.")
        if tip and rules.amended(amendment).reached(tip.signed.head) and amendment.learning_rate:
            warn("The run has finished, so the rate counts only once the budget is raised.")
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


def _check_budget(rules: Rules, tip: SignedHead) -> None:
    spent, budget = rules.spent(tip.head), rules.budget
    if spent and spent[0] > spent[1]:
        assert budget.unit
        reached = Budget.model_validate({budget.unit: spent[0]})
        raise UsageError(
            "count_passed",
            f"The run is at {reached.text}, past {budget.text.removeprefix('round ')}.",
            "Give more, or go back with `p2pd rollback`.",
        )
    if budget.epochs and any(each.candidate.pass_work is None for each in tip.candidates):
        raise UsageError(
            "no_dataset",
            "A learner of this run reports no dataset, so `epochs` cannot be counted.",
            "Give --work instead, or have its script call `swarm.record_dataset`.",
        )


def amend(
    learning_rate: Annotated[
        float | None, typer.Option(metavar="RATE", help="The schedule's peak, from the next head on.")
    ] = None,
    work: Annotated[
        str | None, typer.Option(metavar="AMOUNT", help="The total work at which the run ends, as in 10M.")
    ] = None,
    epochs: Annotated[
        float | None, typer.Option(metavar="N", help="The passes over all data at which the run ends.")
    ] = None,
    duration: Annotated[str | None, time_option(help="The training time at which the run ends.")] = None,
    count: Annotated[int | None, typer.Option(metavar="N", help="The round at which the run ends.")] = None,
    window: Annotated[str | None, time_option(help="Training time per round, as in 90s, or auto.")] = None,
    min_peers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Authors that a head needs.")
    ] = None,
    max_weight: Annotated[
        float | None, typer.Option(metavar="N", help="The most that an author counts, in median authors.")
    ] = None,
    patience: Annotated[
        int | None, typer.Option(metavar="N", help="Stop after N held-out losses with no new low. 0: never.")
    ] = None,
    owner_key: OwnerKeyOption = None,
    home: HomeOption = None,
) -> None:
    """Change the learning rate, the budget or the rounds for every peer. Only the owner can."""
    budget = {"work": work, "epochs": epochs, "duration": duration, "count": count}
    given = budget | {"window": window, "min_peers": min_peers, "max_weight": max_weight}
    given |= {"learning_rate": learning_rate, "patience": patience}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if not changes:
        raise UsageError(
            "nothing_to_amend",
            "Nothing to change.",
            "Give --learning-rate or a budget such as --work, or see --help.",
        )
    amendment = submit(Home.locate(home), owner_key, **changes)
    changed = ", ".join(f"{name} is {value}" for name, value in changes.items())
    say(f"Amendment {amendment.number}: {changed}.")


def finish(
    at_tip: Annotated[
        bool, typer.Option("--at-tip", help="End on the tip as it is, without the work in hand.")
    ] = False,
    owner_key: OwnerKeyOption = None,
    home: HomeOption = None,
) -> None:
    """End the run now, with one last head that holds every node's work in hand. Only the owner can."""
    place = Home.locate(home)
    place.owner_key(owner_key)
    with Store(place) as store:
        manifest, tip = store.ledger.manifest(), store.ledger.tip()
        amendments = [each.amendment for each in store.ledger.amendments()]
    if manifest and manifest.version == 1:
        raise UsageError(
            "old_protocol", "A run of protocol 1 cannot be finished.", "Use `p2pd amend --count`."
        )
    if manifest and tip and AmendmentTree(manifest, amendments).rules.reached(tip.signed.head):
        say("Nothing to do: the run has finished already.")
    elif at_tip or tip is None or _nobody_trains(place):
        amendment = submit(place, owner_key, finish="tip")
        why = "" if at_tip else ", since no node is training"
        say(f"Amendment {amendment.number}: the run ends on its tip{why}.")
    else:
        amendment = submit(place, owner_key, finish="next_head")
        say(f"Amendment {amendment.number}: every node cuts now, and the next head is the last.")
        say("`p2pd wait` waits for it. If no node trains any more, `p2pd finish --at-tip` ends the run.")


def _nobody_trains(home: Home) -> bool:
    """Then no further head would come. A hub hides the nodes behind it, but not their heads."""
    try:
        with Client(home) as client:
            status, peers = client.status(), client.peers()
    except DaemonDownError:
        return False
    if status.state not in ("serving", "paused") or status.timing is None or any(p.training for p in peers):
        return False
    round_s = status.timing.window_s + (status.timing.exchange_s or 0.0) + status.timing.grace_s
    return (status.tip_age_s or 0.0) > _IDLE_ROUNDS * round_s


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
