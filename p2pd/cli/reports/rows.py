"""Reports as rows of text, for the commands that print them once and for `top`."""

import math
from collections.abc import Mapping, Sequence

from p2pd.cli.progress import Bar
from p2pd.cli.reports.peer_rows import trainers_text
from p2pd.control.curves import mean_loss
from p2pd.control.learner_messages import DeviceUse
from p2pd.control.messages import HeadReport, LearnerReport, PeerReport, StatusReport, TransferReport
from p2pd.core.text import duration_text, loss_text, short, size_text

Row = tuple[object, ...]

HEAD_COLUMNS = ("ROUND", "HEAD", "ARTIFACT", "ALL-WORK", "LOSS", "HELD-OUT", "STORED", "AUTHORS")
_TRANSFERS_SHOWN = 4
_WINDOW_LIMITS = {
    "setting": "as set",
    "unmeasured": "until a learner has timed its steps",
    "steps": "for rounds of up to ten steps",
    "exchange": "limited by the exchange",
    "overhead": "limited by the cost of cutting and adopting",
    "shortest": "the shortest there is",
    "longest": "the longest that auto gives",
}


def round_text(status: StatusReport) -> str | None:
    if status.round is None:
        return None
    return f"{status.round} of {status.count}" if status.count else str(status.round)


def progress_text(status: StatusReport) -> str | None:
    if status.progress is None or status.budget is None:
        return None
    left = f", about {duration_text(round(status.eta_s))} left" if status.eta_s else ""
    return f"{math.floor(100 * status.progress)}% of the way to {status.budget.text}{left}"


def _window_text(status: StatusReport) -> str | None:
    if (timing := status.timing) is None:
        return None
    text = f"{duration_text(timing.window_s)}, {_WINDOW_LIMITS.get(timing.window_limit, timing.window_limit)}"
    if timing.step_s is None or timing.exchange_s is None:
        return text
    step, exchange = duration_text(timing.step_s), duration_text(timing.exchange_s)
    return f"{text} (a step takes {step}, the exchange {exchange})"


def next_text(status: StatusReport, names: Mapping[str, str | None]) -> str | None:
    """What the round in progress is waiting for."""
    until_cut_s = status.timing.until_cut_s if status.timing else None
    if until_cut_s:
        return f"cutting in {until_cut_s:.0f} s"
    if status.waiting_for:
        return "waiting for " + ", ".join(names.get(id_) or short(id_) for id_ in status.waiting_for)
    return None if until_cut_s is None else "waiting for the next head"


def hold_up_text(status: StatusReport) -> str | None:
    if (found := status.held_up_by) is None:
        return None
    who = f"{found.name} ({short(found.peer_id)})" if found.name else short(found.peer_id)
    who = "this node" if found.peer_id == status.peer_id else who
    if found.cause == "slow_link":
        return f"{who}: its slow downloads make up {found.share:.0%} of each round"
    return f"{who}: the others wait for its candidates for {found.share:.0%} of each round"


def learner_text(learner: LearnerReport) -> str:
    parts: list[str] = [learner.state]
    if learner.steps:
        parts.append(f"{learner.steps:,} steps")
    if learner.loss is not None:
        parts.append(f"loss {learner.loss:.4f}")
    if learner.learning_rate is not None:
        parts.append(f"rate {learner.learning_rate:.3g}")
    if learner.work_per_s is not None:
        parts.append(f"{learner.work_per_s:,.0f} work/s")
    if learner.busy is not None:
        parts.append(f"{learner.busy:.0%} busy")
    if learner.restarts:
        parts.append(f"{learner.restarts} restart(s)")
    return ", ".join(parts)


def _held_out_text(status: StatusReport) -> str | None:
    best = f"best: {loss_text(status.best_eval_loss)}, round {status.best_round}"
    if status.eval_loss is None:
        return None if status.best_eval_loss is None else best
    text = loss_text(status.eval_loss)
    if status.eval_round not in (None, status.round):
        text = f"{text} in round {status.eval_round}"
    return text if status.best_eval_loss in (None, status.eval_loss) else f"{text} ({best})"


def _device_text(use: DeviceUse) -> str:
    parts = [f"{use.device} ({use.name})"]
    if use.peak_bytes and use.memory_bytes:
        parts.append(f"{size_text(use.peak_bytes)} of {size_text(use.memory_bytes)}")
    if use.rows_per_pass:
        parts.append(f"{use.rows_per_pass} row(s) a pass")
    if use.precision:
        parts.append(use.precision)
    if use.gradient_checkpointing:
        parts.append("checkpointing")
    if use.sharded:
        parts.append("sharded")
    return ", ".join(parts)


def _data_text(learner: LearnerReport) -> str | None:
    if (data := learner.data) is None:
        return None
    shared = f", shared with {data.shared_with} peer(s)" if data.shared_with else ""
    return f"reading pass {data.passes + 1}{shared}"


def transfer_text(transfer: TransferReport) -> str:
    amount = f"{size_text(transfer.received_bytes)} of {size_text(transfer.size_bytes)}"
    return f"{transfer.kind or 'artifact'} {short(transfer.artifact)}: {amount}, {transfer.donors} donor(s)"


def transfer_share(transfer: TransferReport) -> float:
    return transfer.received_bytes / (transfer.size_bytes or 1)


def waiting_bars(status: StatusReport, round_: int | None) -> dict[str, Bar]:
    """For `wait`: the way to that round or to the run's end, and the largest download."""
    at = status.round or 0
    run = Bar(status.progress, progress_text(status) or f"round {at}")
    bars: dict[str, Bar] = {status.state: Bar(at / round_, f"round {at} of {round_}") if round_ else run}
    if status.state == "syncing" and status.transfers:
        largest = max(status.transfers, key=lambda each: each.size_bytes)
        bars["downloading"] = Bar(transfer_share(largest), transfer_text(largest))
    return bars


def status_rows(status: StatusReport, peers: Sequence[PeerReport]) -> list[tuple[str, object]]:
    names = {peer.peer_id: peer.name for peer in peers}
    work, disk, unshown = status.work, status.disk, len(status.transfers) - _TRANSFERS_SHOWN
    return [
        ("run", f"{status.run_name} ({short(status.run)})" if status.run_name else short(status.run)),
        ("run number", status.run_number if (status.run_number or 1) > 1 else None),
        ("state", status.state),
        ("ending", "with the next head" if status.finishing and status.state != "finished" else None),
        ("peak rate", status.learning_rate and f"{status.learning_rate:g}, as amended"),
        ("round", round_text(status)),
        ("progress", progress_text(status)),
        ("window", _window_text(status)),
        ("now", next_text(status, names)),
        ("held up by", hold_up_text(status)),
        ("head", status.head),
        ("artifact", status.artifact),
        ("held-out loss", _held_out_text(status)),
        (
            "chosen wins",
            None if status.eval_wins is None else f"{status.eval_wins:.0%} of the held-out pairs",
        ),
        ("peers", status.peers),
        ("trainers", trainers_text(status, peers)),
        ("learner", learner_text(status.learner)),
        *(("device", _device_text(each)) for each in status.learner.devices),
        ("data", _data_text(status.learner)),
        ("last error", status.learner.last_error),
        ("own work", f"{work.merged:,} merged, {work.open:,} open, {work.lost:,} lost" if work.cut else None),
        *(("downloading", transfer_text(each)) for each in status.transfers[:_TRANSFERS_SHOWN]),
        ("downloading", f"and {unshown} more" if unshown > 0 else None),
        ("disk", f"{size_text(disk.used_bytes)} used of a budget of {size_text(disk.budget_bytes)}"),
        ("name", status.name),
        ("peer id", status.peer_id),
        *(("address", address) for address in status.addresses),
        *(("warning", warning) for warning in status.warnings),
    ]


def head_row(head: HeadReport) -> Row:
    held = "yes" if head.held else "no"
    held_out = loss_text(head.eval_loss)
    if head.eval_wins is not None:
        held_out = f"{held_out}/{head.eval_wins:.0%}"
    authors = ",".join(sorted({short(each.peer_id) for each in head.candidates}))
    joined = "".join(f", joins {short(each.head)} ({each.work:,} work)" for each in head.joined)
    return (
        head.round,
        short(head.head),
        short(head.artifact),
        head.work,
        loss_text(mean_loss(head)),
        held_out,
        "pinned" if head.pinned else held,
        authors + joined or None,
    )
