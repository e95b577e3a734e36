"""The defaults of a new run, which depend on what its `run.toml` does say."""

from typing import Any, TypeVar

from p2pd.core.canonical import Record
from p2pd.core.manifest import MAX_WEIGHT, MergeSettings, RunSettings, Version

# These were measured together: see docs/learning.md.
WHITENED_MERGE = {"rule": "whitened", "root_ema": 0.7, "momentum": 0.6, "codec": "int2"}
WHITENED_TRAIN = {"beta1": 0.6}
STRIPE_ABOVE = 8

RecordT = TypeVar("RecordT", bound=Record)


def with_defaults(settings: RunSettings, protocol: Version) -> RunSettings:
    train, rounds, merge = settings.train, settings.rounds, settings.merge
    if protocol == 1:
        return settings.replace(merge=merge.replace(rule=None))
    if _whitens(merge):
        merge, train = _filled(merge, WHITENED_MERGE), _filled(train, WHITENED_TRAIN)
    else:
        merge = merge.replace(rule="mean")
    merge = merge.replace(stripe_above=merge.stripe_above or STRIPE_ABOVE)
    # A count of rounds says how long the run is only while the window is known.
    window = {} if rounds.count else {"window": "auto"}
    rounds = _filled(rounds, {"max_weight": MAX_WEIGHT, **window})
    return settings.replace(train=train, rounds=rounds, merge=merge)


def _whitens(merge: MergeSettings) -> bool:
    """A file that tunes the outer step and names no rule was written for the mean."""
    return merge.whitens if merge.rule else merge.model_fields_set.isdisjoint({"root_ema", "momentum"})


def _filled(table: RecordT, defaults: dict[str, Any]) -> RecordT:
    missing = {name: value for name, value in defaults.items() if name not in table.model_fields_set}
    return table.replace(**missing)
