"""What needs an operator's attention, in plain words."""

import trio

from p2pd.control.learner_messages import Reading
from p2pd.core.text import short, size_text
from p2pd.daemon.maintenance.repair import Keeper
from p2pd.daemon.node import Node
from p2pd.rounds.machine import Machine
from p2pd.store.ledger import Ledger

# One worse head is noise.
_CLIMBING_HEADS = 3
_CLIMBING_SHARE = 0.02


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
    return warnings


def about_the_disk(node: Node, keeper: Keeper) -> list[str]:
    warnings, budget = [], node.settings.disk_budget
    if trouble := node.disk.trouble:
        remedy = "Make room under" if node.disk.full else "Mend that for"
        warnings.append(f"{trouble} {remedy} {node.home.path}; the node then resumes by itself.")
    if budget and keeper.needed_bytes > budget:
        warnings.append(
            f"The artifacts that cannot be pruned take {size_text(keeper.needed_bytes)},"
            " more than `disk_budget`. Raise it in node.toml, or unpin heads."
        )
    if keeper.missing:
        warnings.append(
            f"{len(keeper.missing)} artifact(s) were damaged on disk, and are being fetched again."
        )
    return warnings


def about_rounds(node: Node, machine: Machine) -> list[str]:
    now, warnings = trio.current_time(), []
    if machine.diverged and machine.diverged.refusal:
        warnings.append(
            f"Most authors build on a head that this node refused. {machine.diverged.refusal.message}"
            " Run `p2pd verify` here. If this node is sound, the owner can `p2pd rollback`;"
            " a restart of this daemon follows the majority instead."
        )
    if machine.state == "waiting_for_peers":
        warnings.append(
            f"A head needs candidates from {machine.rules.min_peers} nodes, and this one may be among them."
            " Start more, or have the owner run `p2pd amend --min-peers N`."
        )
    rules = machine.rules
    for peer_id, status in machine.neighbours.fresh(now):
        if status.amendments == rules.amendments and status.last_amendment != rules.last_amendment:
            warnings.append(
                f"Peer {short(peer_id)} holds another amendment {rules.amendments}: the owner's key was used"
                " on two nodes that had not heard from each other. Make both changes again, on one node."
            )
            break
    if machine.paused:
        warnings.append("Training is paused. `p2pd resume` starts it again.")
    notices = {"This node": machine.faults.notice(now, node.identity.peer_id)}
    notices |= {f"Peer {short(id_)}": status.notice for id_, status in machine.neighbours.fresh(now)}
    told = set()
    for who, notice in notices.items():
        if notice and notice.reason not in told:
            told.add(notice.reason)
            warnings.append(f"{who} refused a record of this node's ({notice.reason}). {notice.message}")
    return warnings
