"""Reports as rows of text, for the commands that print them once and for `top`."""

import math
from collections.abc import Iterable, Mapping

from p2pd.control.learner_messages import DeviceUse
from p2pd.control.messages import HeadReport, LearnerReport, PeerReport, StatusReport, TransferReport
from p2pd.core.text import duration_text, short, size_text

Row = tuple[object, ...]

PEER_COLUMNS = ("PEER", "NAME", "STATE", "ROUND", "TIP", "SHARE", "REFUSED", "RTT", "TRAFFIC", "ADDRESS")
HEAD_COLUMNS = ("ROUND", "HEAD", "ARTIFACT", "ALL-WORK", "LOSS", "HELD-OUT", "STORED", "AUTHORS")
_NAME_CHARACTERS = 16
_TRANSFERS_SHOWN = 4
_WINDOW_LIMITS = {
    "setting": "as set",
    "unmeasured": "until a learner has timed its steps",
    "steps": "for rounds of about ten steps",
    "exchange": "limited by the exchange",
    "overhead": "limited by the cost of cutting and adopting",
    "shortest": "the shortest there is",
    "longest": "the longest that auto gives",
}


def loss_text(loss: float | None) -> str | None:
    return None if loss is None else f"{loss:.4f}"


def mean_loss(head: HeadReport) -> float | None:
    known = [(each.loss, each.work) for each in head.candidates if each.loss is not None]
    total = sum(work for _, work in known)
    return sum(loss * (work / total) for loss, work in known) if known else None


def round_text(status: StatusReport) -> str | None:
    if status.round is None:
        return None
    return f"{status.round} of {status.count}" if status.count else str(status.round)


def progress_text(status: StatusReport) -> str | None:
    if status.progress is None or status.budget is None:
        return None
    left = f", about {duration_text(round(status.eta_s))} left" if status.eta_s else ""
    return f"{math.floor(100 * status.progress)}% of the way to {status.budget.text}{left}"


def window_text(status: StatusReport) -> str | None:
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


def learner_text(learner: LearnerReport) -> str:
    parts = [
        learner.state,
        learner.steps and f"{learner.steps:,} steps",
        learner.loss is not None and f"loss {learner.loss:.4f}",
        learner.work_per_s is not None and f"{learner.work_per_s:,.0f} work/s",
        learner.busy is not None and f"{learner.busy:.0%} busy",
        learner.restarts and f"{learner.restarts} restart(s)",
    ]
    return ", ".join(str(part) for part in parts if part)


def held_out_text(status: StatusReport) -> str | None:
    latest, best = status.eval_loss, status.best_eval_loss
    if latest is None or best in (None, latest):
        return loss_text(latest)
    return f"{loss_text(latest)} (best: {loss_text(best)}, round {status.best_round})"


def device_text(use: DeviceUse) -> str:
    parts = [
        f"{use.device} ({use.name})",
        use.peak_bytes
        and use.memory_bytes
        and f"{size_text(use.peak_bytes)} of {size_text(use.memory_bytes)}",
        use.rows_per_pass and f"{use.rows_per_pass} row(s) a pass",
        use.precision,
        use.gradient_checkpointing and "checkpointing",
        use.sharded and "sharded",
    ]
    return ", ".join(str(part) for part in parts if part)


def data_text(learner: LearnerReport) -> str | None:
    if (data := learner.data) is None:
        return None
    shared = f", shared with {data.shared_with} peer(s)" if data.shared_with else ""
    return f"pass {data.passes + 1}{shared}"


def transfer_text(transfer: TransferReport) -> str:
    amount = f"{size_text(transfer.received_bytes)} of {size_text(transfer.size_bytes)}"
    return f"{transfer.kind or 'artifact'} {short(transfer.artifact)}: {amount}, {transfer.donors} donor(s)"


def status_rows(status: StatusReport, names: Mapping[str, str | None]) -> list[tuple[str, object]]:
    work, disk, unshown = status.work, status.disk, len(status.transfers) - _TRANSFERS_SHOWN
    return [
        ("run", f"{status.run_name} ({short(status.run)})" if status.run_name else short(status.run)),
        ("run number", status.run_number if (status.run_number or 1) > 1 else None),
        ("state", status.state),
        ("ending", "with the next head" if status.finishing and status.state != "finished" else None),
        ("peak rate", status.learning_rate and f"{status.learning_rate:g}, as amended"),
        ("round", round_text(status)),
        ("progress", progress_text(status)),
        ("window", window_text(status)),
        ("now", next_text(status, names)),
        ("head", status.head),
        ("artifact", status.artifact),
        ("held-out loss", held_out_text(status)),
        (
            "chosen wins",
            None if status.eval_wins is None else f"{status.eval_wins:.0%} of the held-out pairs",
        ),
        ("peers", status.peers),
        ("learner", learner_text(status.learner)),
        *(("device", device_text(each)) for each in status.learner.devices),
        ("data", data_text(status.learner)),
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


def _peer_state(peer: PeerReport) -> str:
    if peer.quarantined:
        return "quarantined"
    if not peer.connected:
        return "unlinked"
    return "training" if peer.training else "serving"


def _rtt_text(peer: PeerReport) -> str | None:
    return None if peer.rtt_s is None else f"{peer.rtt_s * 1000:.0f}ms"


def _address_text(peer: PeerReport) -> str | None:
    return f"{peer.address} (inbound)" if peer.inbound else peer.address


def peer_row(peer: PeerReport) -> Row:
    name = peer.name
    if name and len(name) > _NAME_CHARACTERS:
        name = name[: _NAME_CHARACTERS - 3] + "..."
    return (
        short(peer.peer_id),
        name,
        _peer_state(peer),
        peer.round,
        "yes" if peer.holds_tip else "no",
        f"{peer.work_share:.0%}",
        peer.last_refusal and peer.last_refusal.reason,
        _rtt_text(peer),
        size_text(peer.sent_bytes + peer.received_bytes).replace(" ", ""),
        _address_text(peer),
    )


def peer_rows_in_depth(peer: PeerReport, heads: Iterable[HeadReport]) -> list[tuple[str, object]]:
    own = [(head, each) for head in heads for each in head.candidates if each.peer_id == peer.peer_id]
    merged = []
    for head, each in own:
        text = f"work {each.work:,}, norm {each.norm:.3g}, loss {loss_text(each.loss) or '-'}"
        late = f", {each.rounds_late} late" if each.rounds_late else ""
        capped = ", capped" if each.capped else ""
        merged.append((f"in round {head.round}", text + late + capped))
    last = peer.last_refusal
    return [
        ("peer id", peer.peer_id),
        ("name", peer.name),
        ("state", _peer_state(peer)),
        ("address", _address_text(peer)),
        ("round trip", _rtt_text(peer)),
        ("traffic", f"{size_text(peer.sent_bytes)} sent to it, {size_text(peer.received_bytes)} received"),
        ("round", peer.round),
        ("head", peer.head),
        ("holds our tip", "yes" if peer.holds_tip else "no"),
        ("recent work", f"{peer.work_share:.1%} of the swarm's"),
        *merged[-5:],
        ("refusals", ", ".join(f"{reason} x{count}" for reason, count in peer.refusals.items()) or None),
        ("last refusal", last and f"{last.age_s:.0f} s ago: {last.message}"),
    ]


def head_row(head: HeadReport) -> Row:
    held = "yes" if head.held else "no"
    authors = ",".join(sorted({short(each.peer_id) for each in head.candidates}))
    joined = "".join(f", joins {short(each.head)} ({each.work:,} work)" for each in head.joined)
    return (
        head.round,
        short(head.head),
        short(head.artifact),
        head.work,
        loss_text(mean_loss(head)),
        loss_text(head.eval_loss)
        if head.eval_wins is None
        else f"{loss_text(head.eval_loss)}/{head.eval_wins:.0%}",
        "pinned" if head.pinned else held,
        authors + joined or None,
    )
