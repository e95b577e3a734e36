"""Thinning the ledger's old heads, so that it stops growing.

Only where heads carry a tally. Without one, each node adds up its own work from the whole chain.
"""

from sqlite3 import Connection

WHOLE_ROUNDS = 5000  # the latest, of which every record is kept
FETCHED_ROUNDS = 1000  # how far back a node asks for records that it has missed
SAMPLES = 1000  # the most that stand for all older rounds, for the curves
EVERY_ROUNDS = 100

_HELD = "SELECT min(rowid) FROM heads WHERE weights IN (SELECT id FROM artifacts) GROUP BY weights"
_IS_WANTED = f"(pinned OR heads.round = 0 OR heads.id IS :best OR heads.rowid IN ({_HELD}))"
_THIN_CHAIN = f"""
DELETE FROM chain WHERE round IN (
    SELECT round FROM (
        SELECT chain.round, {_IS_WANTED} AS is_wanted,
            row_number() OVER (PARTITION BY chain.round / :stride ORDER BY eval_loss IS NULL, chain.round) n
        FROM chain JOIN heads ON heads.id = chain.head WHERE chain.round < :horizon
    ) WHERE n > 1 AND NOT is_wanted
)"""
_DROP_RECORDS = f"""
DELETE FROM heads WHERE round < :horizon AND NOT {_IS_WANTED} AND id NOT IN (SELECT head FROM chain)"""
_DROP_WINS = "DELETE FROM facts WHERE name GLOB 'wins/*' AND substr(name, 6) NOT IN (SELECT id FROM heads)"


def thin_old_heads(db: Connection, tip_round: int, best_id: str | None) -> None:
    """Of each stretch of old rounds one head stays, if possible one with a held-out loss."""
    horizon = tip_round - WHOLE_ROUNDS
    stride = 1 << (horizon // SAMPLES).bit_length()  # it doubles, so that stretches only ever unite
    values = {"horizon": horizon, "stride": stride, "best": best_id}
    db.execute(_THIN_CHAIN, values)
    db.execute(_DROP_RECORDS, values)
    db.execute(_DROP_WINS)
