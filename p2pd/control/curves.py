"""The figures that each head adds to a run's curves, for pages, screens and trackers."""

from statistics import median_high

from p2pd.control.messages import HeadReport

_LARGEST = 1e30  # a peer may claim any loss, and charts and trackers hold only float32


def bounded(figure: float | None) -> float | None:
    return figure if figure is not None and abs(figure) < _LARGEST else None


def mean_loss(head: HeadReport) -> float | None:
    known = [(loss, each.work) for each in head.candidates if (loss := bounded(each.loss)) is not None]
    total = sum(work for _, work in known)
    return sum(loss * (work / total) for loss, work in known) if known else None


def learning_rate(head: HeadReport) -> float | None:
    """The median of its authors' rates as they cut. Late candidates count only if there is no other."""
    known = [(each.rounds_late, each.learning_rate) for each in head.candidates]
    rates = [(late, rate) for late, rate in known if rate is not None]
    punctual = min((late for late, _ in rates), default=None)
    return median_high(rate for late, rate in rates if late == punctual) if rates else None


def work_per_s(head: HeadReport, earlier: HeadReport) -> float | None:
    """The swarm's speed between two heads: by the run's clock, or in protocol 1 by this node's."""
    took_s = 0.0
    if head.clock_s:
        took_s = head.clock_s - (earlier.clock_s or 0.0)
    elif head.adopted_at and earlier.adopted_at:
        took_s = head.adopted_at - earlier.adopted_at
    return bounded((head.work - earlier.work) / took_s) if took_s > 0 else None
