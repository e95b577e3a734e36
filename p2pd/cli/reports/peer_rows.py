"""Peers as rows of text, for `peers`, `status`, `top` and `report`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from p2pd.control.learner_messages import DeviceUse
from p2pd.control.messages import HeadReport, PeerReport, StatusReport
from p2pd.core.text import duration_text, list_text, loss_text, printable, short, size_text

# A narrow terminal loses the last ones.
PEER_COLUMNS = (
    *("PEER", "NAME", "STATE", "SEEN", "WORK/S", "SHARE", "LOSS", "WARNINGS", "LINK", "DEVICES"),
    *("ROUND", "TIP", "REFUSED", "RTT", "TRAFFIC", "ADDRESS"),
)
WARNING_WORDS = {
    "behind": "It is several rounds behind, so its work comes late.",
    "buffers": "Its buffers are out of line with its peers'.",
    "data": "Some of its data is skipped, truncated or not written as it stands.",
    "device": "Its learner does not use its devices as planned.",
    "disk": "Its disk is full, failing or past its budget.",
    "diverged": "It has refused the head that most authors build on.",
    "learner_failed": "Its learner has failed.",
    "network": "It has trouble with a link.",
    "not_joined": "An earlier tip of its own cannot be joined.",
    "runs": "A queued run waits for its operator, or cannot start there.",
    "settings": "Its node.toml is not in force as it stands.",
    "tracker": "Its curves do not reach a tracker.",
    "work_capped": "Some of its work is capped.",
    "work_late": "Much of its work comes late.",
    "work_lost": "Some of its work is lost.",
}
_NAME_CHARACTERS = 16
_DEVICE_CHARACTERS = 24
_NAMES_SHOWN = 4


def peer_state(peer: PeerReport) -> str:
    if peer.state:
        return peer.state
    if peer.quarantined:  # the daemon is of release 0.1.0
        return "quarantined"
    if not peer.connected:
        return "unlinked"
    return "training" if peer.training else "serving"


def has_trained(peer: PeerReport) -> bool:
    return peer.training or peer.work > 0 or peer.last_seen_s is not None


def by_name(peers: Iterable[PeerReport]) -> list[PeerReport]:
    """Trainers first."""
    return sorted(peers, key=lambda peer: (not has_trained(peer), (peer.name or "~").casefold()))


def amount_text(work: float | None) -> str | None:
    if work is None:
        return None
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if work >= 0.9995 * scale:
            return f"{work / scale:.3g}{suffix}"
    return f"{work:.3g}"


def devices_text(devices: Sequence[DeviceUse]) -> str | None:
    names = Counter("cpu" if each.device == "cpu" else each.name for each in devices)
    brief = {name.removeprefix("NVIDIA ").removeprefix("GeForce "): count for name, count in names.items()}
    return ", ".join(name if count == 1 else f"{count}x {name}" for name, count in brief.items()) or None


def seen_text(peer: PeerReport) -> str | None:
    if peer.connected and peer_state(peer) in ("training", "syncing", "serving", "other_run"):
        return "now"
    return None if peer.last_seen_s is None else f"{duration_text(round(peer.last_seen_s))} ago"


def _rtt_text(peer: PeerReport) -> str | None:
    return None if peer.rtt_s is None else f"{peer.rtt_s * 1000:.0f}ms"


def _address_text(peer: PeerReport) -> str | None:
    return f"{peer.address} (inbound)" if peer.inbound else peer.address


def peer_row(peer: PeerReport) -> tuple[object, ...]:
    seen, devices = seen_text(peer), devices_text(peer.devices)
    more = f"+{len(peer.warnings) - 1}" if len(peer.warnings) > 1 else ""
    return (
        short(peer.peer_id),
        peer.name and printable(peer.name, _NAME_CHARACTERS),
        peer_state(peer),
        seen and seen.removesuffix(" ago").replace(" ", ""),
        amount_text(peer.work_per_s),
        f"{peer.work_share:.0%}",
        loss_text(peer.loss),
        peer.warnings[0] + more if peer.warnings else None,
        peer.route,
        devices and printable(devices, _DEVICE_CHARACTERS),
        peer.round,
        "yes" if peer.holds_tip else "no",
        peer.last_refusal and peer.last_refusal.reason,
        _rtt_text(peer),
        size_text(peer.sent_bytes + peer.received_bytes).replace(" ", "") if peer.address else None,
        _address_text(peer),
    )


def own_entry(status: StatusReport, peers: Sequence[PeerReport]) -> PeerReport | None:
    """This node as one more row among its peers, if it has trained."""
    learner = status.learner
    if not (learner.steps or status.work.cut):
        return None
    return PeerReport(
        peer_id=status.peer_id,
        name="(this node)",
        connected=True,
        address=None,
        inbound=False,
        round=status.round,
        head=status.head,
        holds_tip=True,
        training=status.state == "training",
        work_share=max(0.0, 1 - sum(peer.work_share for peer in peers)) if status.work.merged else 0.0,
        rtt_s=None,
        sent_bytes=0,
        received_bytes=0,
        refusals={},
        last_refusal=None,
        quarantined=False,
        work=status.work.merged,
        work_per_s=learner.work_per_s,
        loss=learner.loss,
        devices=learner.devices,
    )


def _names_text(peers: Sequence[PeerReport]) -> str:
    names = [printable(peer.name or short(peer.peer_id), _NAME_CHARACTERS) for peer in peers]
    return list_text(names, _NAMES_SHOWN)


def trainers_text(status: StatusReport, peers: Sequence[PeerReport]) -> str | None:
    """As in "3 training at 12.5k work/s, 1 gone (lab)"."""
    by_state = defaultdict(list)
    for peer in by_name([*filter(None, [own_entry(status, peers)]), *peers]):
        if has_trained(peer):
            state = peer_state(peer)
            by_state["idle" if state == "serving" else state].append(peer)
    parts = []
    if training := by_state.pop("training", None):
        speeds = [peer.work_per_s for peer in training if peer.work_per_s]
        parts.append(
            f"{len(training)} training" + (f" at {amount_text(sum(speeds))} work/s" if speeds else "")
        )
    for state, some in sorted(by_state.items()):
        names = f" ({_names_text(some)})" if state in ("gone", "other_run") else ""
        parts.append(f"{len(some)} {state.replace('other_run', 'last seen in another run')}{names}")
    if warning := [peer for peer in by_name(peers) if peer.warnings and peer_state(peer) != "gone"]:
        parts.append(f"{len(warning)} with warnings ({_names_text(warning)})")
    return ", ".join(parts) or None


def peer_rows_in_depth(peer: PeerReport, heads: Iterable[HeadReport]) -> list[tuple[str, object]]:
    own = [(head, each) for head in heads for each in head.candidates if each.peer_id == peer.peer_id]
    merged = []
    for head, each in own:
        text = f"work {each.work:,}, norm {each.norm:.3g}, loss {loss_text(each.loss) or '-'}"
        late = f", {each.rounds_late} late" if each.rounds_late else ""
        capped = ", capped" if each.capped else ""
        merged.append((f"in round {head.round}", text + late + capped))
    last, traffic = peer.last_refusal, None
    if peer.connected:
        traffic = f"{size_text(peer.sent_bytes)} sent to it, {size_text(peer.received_bytes)} received"
    return [
        ("peer id", peer.peer_id),
        ("name", peer.name),
        ("state", peer_state(peer)),
        ("in run", peer.other_run),
        ("last seen", seen_text(peer)),
        ("speed", None if peer.work_per_s is None else f"{amount_text(peer.work_per_s)} work/s"),
        ("loss", loss_text(peer.loss)),
        ("learning rate", None if peer.learning_rate is None else f"{peer.learning_rate:.3g}"),
        *(("device", _device_in_depth(each)) for each in peer.devices),
        ("link", f"{peer.route}, through {peer.via}" if peer.via else peer.route),
        ("address", _address_text(peer) or "none: it is no neighbour of this node"),
        ("round trip", _rtt_text(peer)),
        ("traffic", traffic),
        ("round", peer.round),
        ("head", peer.head),
        ("holds our tip", "yes" if peer.holds_tip else "no"),
        ("recent work", f"{peer.work_share:.1%} of the swarm's"),
        *merged[-5:],
        ("refusals", ", ".join(f"{reason} x{count}" for reason, count in peer.refusals.items()) or None),
        ("last refusal", last and f"{last.age_s:.0f} s ago: {last.message}"),
        *(("warning", f"{WARNING_WORDS.get(kind, '')} ({kind})".strip()) for kind in peer.warnings),
        ("", "`p2pd status` on that node says more." if peer.warnings else None),
    ]


def _device_in_depth(use: DeviceUse) -> str:
    return f"{use.device} ({use.name})" + (f", {size_text(use.memory_bytes)}" if use.memory_bytes else "")
