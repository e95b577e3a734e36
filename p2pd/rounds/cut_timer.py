"""When a cut is ordered."""

from p2pd.rounds.pace import Pace

NEVER = float("inf")
LAST_CUT_S = 60.0  # a learner with no work in hand never answers


class CutTimer:
    """Owns the orders to cut: when the next is due, and whether the learner still owes an answer."""

    def __init__(self) -> None:
        self.attached = False
        self.cuts = 0  # ordered so far
        self.first_at = NEVER  # when this round's first cut is, or was, due
        self.next_at = NEVER
        self._round_at = self._attached_at = -NEVER
        self._unanswered_at: float | None = None
        self.last_cut_owed_until = -NEVER  # the cut before a pause
        self._last_order = 0

    def attach(self, now: float, window_s: float) -> None:
        self.attached, self._attached_at, self._unanswered_at = True, now, None
        self.first_at = self.next_at = self._first_cut_at(window_s)

    def detach(self) -> None:
        self.attached, self.last_cut_owed_until = False, -NEVER

    def start_round(self, now: float, window_s: float, cut_first: bool) -> None:
        if cut_first and self.attached and self.next_at == self.first_at:
            self.cuts += 1
        self._round_at = now
        self.first_at = self.next_at = now + window_s

    def since_cut_s(self, now: float) -> float | None:
        """Since this round's first cut was ordered, if it was."""
        return None if self.next_at == self.first_at else now - self.first_at

    def rewindow(self, now: float, pace: Pace) -> None:
        """A shorter window must not wait for the longer one to end."""
        if self.next_at == self.first_at:
            self.first_at = self.next_at = max(now, self._first_cut_at(pace.window_s))
        else:
            self.next_at = min(self.next_at, now + 2 * pace.round_s)

    def hurry(self, now: float) -> None:
        """Have the next cut now."""
        self.first_at, self.next_at = min(self.first_at, now), min(self.next_at, now)

    def tick(self, now: float, round_s: float) -> None:
        if self.attached and now >= self.next_at:
            self.cuts += 1
            self.next_at = now + 2 * round_s
            if self._unanswered_at is None:
                self._unanswered_at = now

    def order_last_cut(self, now: float) -> None:
        self.cuts += 1
        self._last_order, self.last_cut_owed_until = self.cuts, now + LAST_CUT_S

    def answered(self, now: float, order: int) -> float | None:
        """How long the learner took, if a cut was outstanding."""
        if order >= self._last_order:
            self.last_cut_owed_until = -NEVER
        ordered_at, self._unanswered_at = self._unanswered_at, None
        return None if ordered_at is None else now - ordered_at

    def is_owed(self, now: float, patience_s: float) -> bool:
        return self.attached and self._unanswered_at is not None and now < self._unanswered_at + patience_s

    def responsive(self, now: float, grace_s: float) -> bool:
        return self.attached and (self._unanswered_at is None or now < self._unanswered_at + grace_s)

    def _first_cut_at(self, window_s: float) -> float:
        """A newcomer joins the round in progress, unless that leaves it under half a window."""
        return max(self._round_at + window_s, self._attached_at + window_s / 2)
