"""How long the run will take from this moment."""

import math

from p2pd.rounds.view import View

_LEAST_ROUNDS = 0.1  # that a head which is overdue is still expected to take


def mean_round_s(view: View) -> float:
    """Over the last few heads."""
    heads = view.recent_heads
    if len(heads) > 1 and (took_s := (heads[0].clock_s or 0.0) - (heads[-1].clock_s or 0.0)) > 0:
        return took_s / (len(heads) - 1)
    return view.pace.window_s + (view.timing.exchange_s if view.timing else 0.0)  # protocol 1 has no clock


def time_left_s(view: View, tip_age_s: float) -> float | None:
    """A run ends with a whole round, and part of the present one has passed."""
    if not (from_tip_s := view.eta_s):
        return from_tip_s
    round_s = mean_round_s(view)
    rounds = math.ceil(min(from_tip_s / round_s, 1e15) - 1e-6)
    return (max(1, rounds) - min(tip_age_s / round_s, 1 - _LEAST_ROUNDS)) * round_s
