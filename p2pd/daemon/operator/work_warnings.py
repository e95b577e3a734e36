"""Work that is lost, capped, late or missing: how much, why, and what to do about it."""

from collections.abc import Callable

from p2pd.control.messages import WorkReport
from p2pd.core.tally import AuthorTally
from p2pd.core.text import short
from p2pd.rounds.tree import SUFFIX
from p2pd.rounds.view import View

_OLD_LOSS_SHARE = 0.01  # a smaller loss is mentioned only while it is recent
_LATE_SHARE = 1 / 3  # any node is a round late now and then
_BEHIND_ROUNDS = 4
_ABSENT_ROUNDS = 2
_NAMES = 8
_PROTOCOL_2 = "A run of protocol 2 would keep it."
_CAUSES = {
    "old_epoch": "The owner rolled the run back (old_epoch), so there is nothing to do.",
    "lighter_branch": "This node was cut off, and the other side's chain won (lighter_branch). "
    f"Set `min_peers` above half of the trainers to make one side wait. {_PROTOCOL_2}",
    "too_old": "Its candidates reached no proposer in time (too_old). "
    "Check this node's line and the length of its steps, or have the owner raise `window`.",
    "damaged": "A candidate's file was damaged before any peer had it (damaged). Check this node's disk.",
    "ended": "The run ended before it could be merged. Raising the budget would take it up.",
    "unknown": "That was before this daemon started: `p2pd events` says why.",
}
_CAPS = {
    "work": "it claims far more work than its peers, for a delta of their size. "
    "Count `work` in the same unit on every node; or the owner can raise `max_weight`.",
    "norm": "its deltas are far larger than its work explains. "
    "Compare its learning rate and data with its peers'.",
}


def about_own_work(view: View, work: WorkReport) -> list[str]:
    return [warning for some in own_work_by_kind(view, work).values() for warning in some]


def own_work_by_kind(view: View, work: WorkReport) -> dict[str, list[str]]:
    return {
        "work_lost": _lost(view, work),
        "work_capped": _capped(view),
        "work_late": _late(view),
        "behind": _behind(view),
        "not_joined": _not_joined(view),
    }


def _lost(view: View, work: WorkReport) -> list[str]:
    setbacks = view.setbacks
    is_recent = setbacks.last_loss is not None and setbacks.rounds_since_loss <= SUFFIX
    if not work.lost or view.state == "syncing" or not (is_recent or work.lost >= _OLD_LOSS_SHARE * work.cut):
        return []
    cause = setbacks.last_loss
    if any(why_not for _, why_not in view.displaced):
        why = "Its branch was not joined."
    elif view.run_is_over and view.open_work >= work.lost:
        why = _CAUSES["ended"]
    elif cause in (None, "dropped"):
        why = _CAUSES["unknown"]
    else:
        why = _CAUSES.get(cause or "", f"Its candidates were refused ({cause}): `p2pd events` says more.")
    return [f"{work.lost:,} of this node's {work.cut:,} work ({work.lost / work.cut:.0%}) is lost. {why}"]


def _capped(view: View) -> list[str]:
    recent = view.setbacks.recent
    if not (caps := [part.cap for part in recent if part.cap]):
        return []
    capped, total = sum(part.capped for part in recent), sum(part.work for part in recent)
    remedy = _CAPS[caps[-1]]
    if not view.rules.protocol.work_vouches_for_norm:
        remedy = f"protocol 1 caps any node that is far faster than the others. {_PROTOCOL_2}"
    return [f"{capped:,} of this node's last {total:,} work was capped, and counts for less: {remedy}"]


def _late(view: View) -> list[str]:
    recent = view.setbacks.recent
    late, total = sum(part.late for part in recent), sum(part.work for part in recent)
    rounds = [part.rounds_late for part in recent if part.late]
    if sum(rounds) < 2 or late < _LATE_SHARE * total:
        return []
    if view.timing and view.timing.step_s > view.pace.window_s:
        cause = f"a step takes {view.timing.step_s:.3g} s here. Take smaller steps"
    else:
        cause = "candidates are slow to reach or leave this node. Raise its bandwidth caps or mend its line"
    return [
        f"{late:,} of this node's last {total:,} work came up to {max(rounds)} round(s) late,"
        f" and counts for less: {cause}, or have the owner raise `window`."
    ]


def _behind(view: View) -> list[str]:
    """A node that cannot keep up sees its late work only in heads that it has not got yet."""
    if view.tip is None or view.state != "syncing" or not view.open_work:
        return []
    tips = (status.tip for status in view.fresh_statuses.values() if status.tip)
    behind = max((tip.round - view.tip.round for tip in tips if tip.epoch == view.tip.epoch), default=0)
    if behind < _BEHIND_ROUNDS:
        return []
    outcome = "counts for less" if view.rules.protocol.tallies else "is lost"
    return [
        f"This node is {behind} rounds behind its peers, so {view.open_work:,} of its work comes late, and"
        f" {outcome}. If that lasts, its downloads are slower than the rounds: raise its `download_limit`"
        " or mend its line, or have the owner raise `window`."
    ]


def _not_joined(view: View) -> list[str]:
    return [
        f"This node's earlier tip, round {head.round}, cannot be joined {why_not} It is kept here:"
        f" `p2pd export DIR --head {short(head.id)}` writes it, and the owner can `p2pd rollback` to it."
        for head, why_not in view.displaced
        if why_not
    ]


def absent_authors(view: View, own_id: str) -> list[AuthorTally]:
    """Who trained in a finished run, and then fell silent without a word. The latest come first."""
    if (tip := view.tip) is None or not view.run_is_over:
        return []
    here = {own_id, *view.fresh_statuses}
    silent = (each for each in tip.counted.authors if each.round <= tip.round - _ABSENT_ROUNDS)
    absent = [
        each
        for each in silent
        if not (each.left or each.is_done or each.author in here or each.is_revoked(view.rules.revoked))
    ]
    return sorted(absent, key=lambda each: -each.round)


def about_the_absent(absent: list[AuthorTally], name_of: Callable[[AuthorTally], str]) -> list[str]:
    if not absent:
        return []
    names = ", ".join(f"{name_of(each)} (last in round {each.round})" for each in absent[:_NAMES])
    more = f" and {len(absent) - _NAMES} more" if len(absent) > _NAMES else ""
    return [
        f"The run has finished without {names}{more}. If they have trained on alone, their work joins"
        " the last head when they connect again, so keep a daemon running, and export after that."
    ]
