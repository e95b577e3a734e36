"""What needs an operator's attention, in plain words."""

from p2pd.control.learner_messages import Reading
from p2pd.core.budget import UNITS
from p2pd.core.home import Home
from p2pd.core.text import printable, short, size_text
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.maintenance.pruner import Pruner
from p2pd.daemon.maintenance.repair import Repairer
from p2pd.daemon.settings import LiveSettings
from p2pd.rounds.view import View
from p2pd.store.ledger import Ledger

# One worse head is noise.
_CLIMBING_HEADS = 3
_CLIMBING_SHARE = 0.02
_UNSTRIPED_HEADS = 3  # the first may come before nodes have seen the crowd


def about_learning(ledger: Ledger, reading: Reading | None) -> list[str]:
    warnings = []
    if (best := ledger.best()) and best.eval_loss is not None:
        lowest, round_ = best.eval_loss, best.signed.head.round
        later = ledger.eval_losses_after(round_, _CLIMBING_HEADS)
        if len(later) == _CLIMBING_HEADS and min(later) > lowest + _CLIMBING_SHARE * abs(lowest):
            warnings.append(
                f"The held-out loss has climbed to {later[0]:.4f}, from {lowest:.4f} in round {round_}."
                " The run may be overfitting, or its learning rate too high."
                " `p2pd export --head best` writes that round."
            )
    return warnings + about_data(reading)


def about_data(reading: Reading | None) -> list[str]:
    warnings = []
    if reading and reading.skipped:
        warnings.append(f"{reading.skipped:,} broken record(s) were skipped. `p2pd data` shows where.")
    if reading and reading.truncated:
        warnings.append(
            f"{reading.truncated:,} example(s) were longer than `sequence_length`, and truncated."
        )
    if reading and reading.empty:
        warnings.append(
            f"{reading.empty:,} example(s) were left out: they have no answer, or it starts"
            " past `sequence_length`."
        )
    if reading and reading.warnings:
        warnings += map(printable, reading.warnings)
    return warnings


def about_the_home(
    home: Home, settings: LiveSettings, disk: DiskHealth, pruner: Pruner, repairer: Repairer
) -> list[str]:
    warnings, budget = [], settings.current.disk_budget
    if disk.trouble:
        remedy = "Make room under" if disk.full else "Mend that for"
        warnings.append(f"{disk.trouble} {remedy} {home.path}; the node then resumes by itself.")
    if budget and pruner.needed_bytes > budget:
        warnings.append(
            f"The artifacts that cannot be pruned take {size_text(pruner.needed_bytes)},"
            " more than `disk_budget`. Raise it in node.toml, or unpin heads."
            + (" `p2pd runs --remove` frees an earlier run's." if home.runs_folder.exists() else "")
        )
    if repairer.shortage:
        warnings.append(
            f"{repairer.shortage} The node only serves until there is room."
            " `p2pd runs --remove` frees an earlier run's heads and base."
        )
    if repairer.missing:
        warnings.append(
            f"{len(repairer.missing)} artifact(s) were damaged on disk, and are being fetched again."
        )
    return warnings


def about_stripes(view: View, stripe_above: int | None) -> list[str]:
    heads = view.recent_heads[:_UNSTRIPED_HEADS]
    if stripe_above is None or view.run_is_over or len(heads) < _UNSTRIPED_HEADS:
        return []
    if any(head.stripes or len(head.contributions) <= stripe_above for head in heads):
        return []
    return [
        "Striped rounds keep failing, so each round waits and then sends whole candidates. Most often the"
        " trainers cannot link with each other: keep `relay` on for the nodes that can be reached,"
        " or found the next run with `stripe_above = 1000`."
    ]


def about_rounds(view: View, own_id: str) -> list[str]:
    rules, warnings = view.rules, []
    if view.diverged:
        warnings.append(
            f"Most authors build on a head that this node refused. {view.diverged}"
            " Run `p2pd verify` here. If this node is sound, the owner can `p2pd rollback`;"
            " a restart of this daemon follows the majority instead."
        )
    if view.state == "waiting_for_peers":
        warnings.append(
            f"A head needs candidates from {rules.min_peers} nodes, and this one may be among them."
            " Start more, or have the owner run `p2pd amend --min-peers N`."
        )
    for peer_id, status in view.fresh_statuses.items():
        has_rival = status.amendments == rules.amendments and status.last_amendment != rules.last_amendment
        if has_rival and not rules.protocol.chains_amendments:
            warnings.append(
                f"Peer {short(peer_id)} holds another amendment {rules.amendments}: the owner's key was used"
                " on two nodes that had not heard from each other. Make both changes again, on one node."
            )
            break
    for amendment in view.overruled:
        changes = amendment.model_dump(
            exclude_none=True,
            include={*UNITS, "window", "min_peers", "max_weight", "learning_rate", "patience", "finish"},
        )
        if changes:
            said = ", ".join(f"{name} = {value}" for name, value in changes.items())
            warnings.append(
                f"Amendment {amendment.number} ({said}) does not hold: the owner's key was used on"
                " another node at the same time, and that one's won. Make the change again if it is wanted."
            )
    if view.paused:
        warnings.append("Training is paused. `p2pd resume` starts it again.")
    notices = {"This node": view.faults[own_id].notice(view.now)}
    notices |= {f"Peer {short(id_)}": status.notice for id_, status in view.fresh_statuses.items()}
    told = set()
    for who, notice in notices.items():
        if notice and notice.reason not in told:
            told.add(notice.reason)
            warnings.append(f"{who} refused a record of this node's ({notice.reason}). {notice.message}")
    return warnings
