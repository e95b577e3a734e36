"""The node's recent events. Faults are counted apart, so that routine cannot push them out."""

from collections.abc import Sequence

from p2pd.core.events import Event
from p2pd.store.database import Database

KEPT = 2000  # of each kind


class Events:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, events: Sequence[Event]) -> None:
        with self._db.transaction() as db:
            # JSON, since the canonical encoding would sort the fields.
            rows = ((event.number, event.level != "info", event.model_dump_json()) for event in events)
            db.executemany("INSERT OR IGNORE INTO events VALUES (?, ?, ?)", rows)
            for fault in {event.level != "info" for event in events}:
                db.execute(
                    "DELETE FROM events WHERE fault = ?1 AND number <="
                    " (SELECT number FROM events WHERE fault = ?1 ORDER BY number DESC LIMIT 1 OFFSET ?2)",
                    (fault, KEPT),
                )

    def last(self, limit: int = 2 * KEPT, after: int = 0) -> list[Event]:
        """Oldest first."""
        query = "SELECT record FROM events WHERE number > ? ORDER BY number DESC LIMIT ?"
        return [
            Event.model_validate_json(record) for (record,) in reversed(self._db.rows(query, after, limit))
        ]
