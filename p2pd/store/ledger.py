"""A run's history as this node knows it. Records are verified before they come here."""

import json
import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from sqlite3 import Connection
from typing import NamedTuple, TypeVar

from p2pd.core.canonical import Id, Record
from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import P2pdError
from p2pd.core.genesis import Genesis
from p2pd.core.manifest import Manifest
from p2pd.core.membership import Revocations
from p2pd.core.queued_runs import Barred
from p2pd.core.records import Candidate, Head, SignedAmendment, SignedCandidate, SignedGenesis, SignedHead
from p2pd.store import compaction
from p2pd.store.database import Database

RecordT = TypeVar("RecordT", bound=Record)

FIRST_MANIFEST_FACT = "runs.first"
REVOKED_FACT = "runs.revoked"  # in other runs of this membership

_PAGE = 256
_UNSETTLED_ROUNDS = 16  # a reorg is seldom deeper
# A fact for each head, since a new column would lock release 0.1.0 out of the ledger.
_WINS = "(SELECT facts.record FROM facts WHERE name = 'wins/' || heads.id) AS eval_wins"
_CHAIN = (
    f"SELECT record, adopted_at, eval_loss, pinned, {_WINS} FROM chain JOIN heads ON heads.id = chain.head"
)
_decode_head = lru_cache(maxsize=16)(SignedHead.decode)  # the last few are read dozens of times a round


def no_manifest() -> P2pdError:
    return P2pdError("no_manifest", "This node has not met the swarm yet.", "Run its daemon first.")


@dataclass(frozen=True)
class ChainEntry:
    signed: SignedHead
    adopted_at: float | None  # Unix time, for people only; None if the node never held it
    eval_loss: float | None
    pinned: bool
    eval_wins: float | None = None


class _Displaced(Record):
    heads: tuple[Id, ...]


class _Survey(NamedTuple):
    """What the chain's rows say, up to one of them."""

    round: int = 0
    head_id: str = ""
    work_before: int = 0  # this node's own
    lowest: int = 0  # the round just above the highest gap


class Run(NamedTuple):
    manifest: Manifest
    genesis: Genesis


class Ledger:
    """Owns the records, and the `chain` table: the tip and its ancestors, one row a round.

    A node that joined late or fell behind lacks some rounds until peers supply them. The rows under such
    a gap are the line that it last followed, and stand unless the gap's records show another. Old rounds
    are thinned out, as `compaction.py` says.
    """

    def __init__(self, database: Database, peer_id: str) -> None:
        self._db = database
        self._peer_id = peer_id
        self._settled = _Survey()
        self._compacted_at = 0

    @cached_property
    def run(self) -> Run:
        """Only for callers who know that the genesis is here. It never changes."""
        manifest, signed = self.manifest(), self.genesis()
        assert manifest and signed
        return Run(manifest, signed.genesis)

    def fact(self, name: str, kind: type[RecordT]) -> RecordT | None:
        record = self._db.value("SELECT record FROM facts WHERE name = ?", name)
        return kind.decode(record) if record else None

    def set_fact(self, name: str, record: Record) -> None:
        self._db.write("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, record.encode())

    def manifest(self) -> Manifest | None:
        return self.fact("manifest", Manifest)

    def first_manifest(self) -> Manifest | None:
        """Of the run that the members' invites name."""
        return self.fact(FIRST_MANIFEST_FACT, Manifest) or self.manifest()

    def genesis(self) -> SignedGenesis | None:
        return self.fact("genesis", SignedGenesis)

    def found(self, genesis: SignedGenesis, first: SignedHead) -> None:
        """Store the genesis and adopt round 0 in one commit, since no peer could supply a missing half."""
        with self._db.transaction() as db:
            db.execute("INSERT INTO facts VALUES ('genesis', ?)", (genesis.encode(),))
            self._adopt(db, first)

    def amendments(self) -> list[SignedAmendment]:
        """Each after the one that it follows."""
        rows = self._db.rows("SELECT record FROM amendments ORDER BY number")
        return [SignedAmendment.decode(record) for (record,) in rows]

    def revocations(self) -> Revocations:
        revoked = (self.fact(REVOKED_FACT, Barred) or Barred()).revocations
        for signed in self.amendments():
            revoked = revoked.plus(signed.amendment.revoke_grant, signed.amendment.revoke_peer)
        return revoked

    def add_amendment(self, signed: SignedAmendment, rollback: SignedHead | None = None) -> None:
        with self._db.transaction() as db:
            # Rows are numbered as they come, which differs from the amendments' numbers only with rivals.
            db.execute(
                "INSERT INTO amendments (record) SELECT ?1"
                " WHERE NOT EXISTS (SELECT 1 FROM amendments WHERE record = ?1)",
                (signed.encode(),),
            )
            if rollback:
                self._adopt(db, rollback)

    def head(self, head_id: str) -> SignedHead | None:
        record = self._db.value("SELECT record FROM heads WHERE id = ?", head_id)
        return _decode_head(record) if record else None

    def head_with(self, weights_id: str) -> SignedHead | None:
        """The first that this node heard of. A rollback copies it."""
        record = self._db.value(
            "SELECT record FROM heads WHERE weights = ? ORDER BY rowid LIMIT 1", weights_id
        )
        return _decode_head(record) if record else None

    def head_ids(self, prefix: str) -> list[str]:
        """At most two, which is enough to tell a unique prefix from an ambiguous one."""
        query = "SELECT id FROM heads WHERE id >= ? AND id < ? LIMIT 2"
        return [head_id for (head_id,) in self._db.rows(query, prefix, prefix + "g")]

    def ancestry(self, head_id: str, limit: int) -> list[SignedHead]:
        """A head and then its ancestors, newest first."""
        line: list[SignedHead] = []
        while len(line) < limit and (signed := self.head(head_id)):
            line.append(signed)
            head_id = signed.head.parent
        return line

    def tip(self) -> ChainEntry | None:
        return next(self._entries("ORDER BY chain.round DESC LIMIT 1"), None)

    def oldest(self) -> ChainEntry | None:
        """The lowest head from which the chain has no gap up to the tip."""
        return self.at_round(self._survey()[0])

    def above_gap(self) -> Head | None:
        """The head whose ancestors' records are still to be fetched, if there is one."""
        tip, oldest = self.tip(), self.oldest()
        if tip is None or oldest is None:
            return None
        head = oldest.signed.head
        is_enough = tip.signed.head.tally and tip.signed.head.round - head.round >= compaction.FETCHED_ROUNDS
        return None if is_enough or head.round == 0 else head

    def compact(self) -> None:
        """Does nothing, except now and then in a long run."""
        tip = self.tip()
        if tip is None or tip.signed.head.tally is None:
            return
        round_ = tip.signed.head.round
        if round_ >= max(self._compacted_at, compaction.WHOLE_ROUNDS) + compaction.EVERY_ROUNDS:
            best = self.best()
            with self._db.transaction() as db:
                compaction.thin_old_heads(db, round_, best.signed.head.id if best else None)
            self._compacted_at, self._settled = round_, _Survey()

    def at_round(self, round_: int) -> ChainEntry | None:
        return next(self._entries("WHERE chain.round = ?", round_), None)

    def chain(self, limit: int | None = None, before_round: int | None = None) -> Iterator[ChainEntry]:
        """The last `limit` heads, or all, oldest first, read a page at a time."""
        end = math.inf if before_round is None else before_round
        rounds = "SELECT round FROM chain WHERE round < ? ORDER BY round DESC LIMIT ?"
        ((start, last),) = self._db.rows(f"SELECT min(round), max(round) FROM ({rounds})", end, limit or -1)
        clause = "WHERE chain.round BETWEEN ? AND ? ORDER BY chain.round LIMIT ?"
        while page := list(self._entries(clause, start, last, _PAGE)):
            yield from page
            start = page[-1].signed.head.round + 1

    def adopt(
        self, signed: SignedHead, ancestors: tuple[SignedHead, ...] = (), displaced: tuple[str, ...] = ()
    ) -> None:
        """Make a head the tip. Earlier tips stay on record, and those that are `displaced` are to be kept."""
        with self._db.transaction() as db:
            for ancestor in ancestors:
                self._insert_head(db, ancestor)
            self._adopt(db, signed)
            self._set_displaced(db, displaced)

    def displaced(self) -> list[SignedHead]:
        found = self.fact("displaced", _Displaced)
        return [signed for head_id in (found.heads if found else ()) if (signed := self.head(head_id))]

    def add_heads(self, line: tuple[SignedHead, ...]) -> None:
        """Of another branch, for neighbours to ask for."""
        with self._db.transaction() as db:
            for signed in line:
                self._insert_head(db, signed)

    def extend_history(self, page: tuple[SignedHead, ...]) -> Head | None:
        """Put older heads under their child on the chain. If that narrows a gap, returns its upper end."""
        by_id = {signed.head.id: signed for signed in page}
        top = max(signed.head.round for signed in page)
        with self._db.transaction() as db:
            row = db.execute(f"{_CHAIN} WHERE chain.round = ? + 1", (top,)).fetchone()
            if row is None:
                return None
            child = lowest = _decode_head(row[0])
            while parent := by_id.get(lowest.head.parent):
                self._insert_head(db, parent)
                lowest = parent
            return None if lowest is child else self._link_ancestors(db, child)

    def set_eval_loss(
        self, head_id: str, loss: float, sample: str | None = None, wins: float | None = None
    ) -> None:
        """Losses on another sample cannot be compared with this one, and are forgotten."""
        name = (sample or "").encode()
        with self._db.transaction() as db:
            if db.execute("SELECT record FROM facts WHERE name = 'held_out'").fetchone() != (name,):
                db.execute("UPDATE heads SET eval_loss = NULL WHERE eval_loss IS NOT NULL")
                db.execute("DELETE FROM facts WHERE name GLOB 'wins/*'")
                db.execute("INSERT OR REPLACE INTO facts VALUES ('held_out', ?)", (name,))
            db.execute("UPDATE heads SET eval_loss = ? WHERE id = ?", (loss, head_id))
            if wins is not None:
                db.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", (f"wins/{head_id}", wins))

    def best(self) -> ChainEntry | None:
        """The head on the chain with the lowest held-out loss; of equals, the first."""
        measured = "WHERE eval_loss IS NOT NULL AND chain.round = heads.round"
        return next(self._entries(f"{measured} ORDER BY eval_loss, heads.round LIMIT 1"), None)

    def eval_losses_after(self, round_: int, limit: int) -> list[float]:
        """The last `limit` that were measured after that round, newest first."""
        later = f"{_CHAIN} WHERE chain.round > ? AND eval_loss IS NOT NULL ORDER BY chain.round DESC LIMIT ?"
        return [loss for (loss,) in self._db.rows(f"SELECT eval_loss FROM ({later})", round_, limit)]

    def latest_eval_loss(self) -> float | None:
        """Of the newest head that has one, among the last few."""
        return self._latest("eval_loss")

    def latest_eval_wins(self) -> float | None:
        return self._latest("eval_wins")

    def _latest(self, figure: str) -> float | None:
        query = f"SELECT {figure} FROM ({_CHAIN} ORDER BY chain.round DESC LIMIT 8)"
        return next((value for (value,) in self._db.rows(query) if value is not None), None)

    def set_pinned(self, head_id: str, pinned: bool) -> None:
        self._db.write("UPDATE heads SET pinned = ? WHERE id = ?", pinned, head_id)

    def pinned(self) -> list[SignedHead]:
        return [_decode_head(record) for (record,) in self._db.rows("SELECT record FROM heads WHERE pinned")]

    def held_weights(self) -> list[tuple[int, ArtifactRef]]:
        """Of heads on any branch, with their rounds. The latest come first, and of those the chain's."""
        rows = self._db.rows(
            "SELECT heads.round, weights, length FROM artifacts CROSS JOIN heads ON weights = artifacts.id"
            " LEFT JOIN chain ON chain.round = heads.round ORDER BY heads.round DESC, head = heads.id DESC"
        )
        return [(round_, ArtifactRef(id=id_, length=length)) for round_, id_, length in rows]

    def add_candidate(self, signed: SignedCandidate) -> None:
        """Record a candidate whose delta is held and screened."""
        candidate = signed.candidate
        with self._db.transaction() as db:
            row = (candidate.id, candidate.start.round, signed.encode())
            is_new = db.execute("INSERT OR IGNORE INTO candidates VALUES (?, ?, ?)", row).rowcount
            if is_new and candidate.author == self._peer_id:
                db.execute(
                    "INSERT INTO counters VALUES ('cut_work', ?1)"
                    " ON CONFLICT (name) DO UPDATE SET value = value + ?1",
                    (candidate.work,),
                )
                db.execute("INSERT OR REPLACE INTO facts VALUES ('last_cut', ?)", (candidate.encode(),))

    def last_cut(self) -> Candidate | None:
        return self.fact("last_cut", Candidate)

    def has_candidate(self, candidate_id: str) -> bool:
        return self._db.value("SELECT 1 FROM candidates WHERE id = ?", candidate_id) is not None

    def candidate(self, candidate_id: str) -> SignedCandidate | None:
        record = self._db.value("SELECT record FROM candidates WHERE id = ?", candidate_id)
        return SignedCandidate.decode(record) if record else None

    def candidates(self, since_round: int) -> list[SignedCandidate]:
        rows = self._db.rows("SELECT record FROM candidates WHERE round >= ? ORDER BY id", since_round)
        return [SignedCandidate.decode(record) for (record,) in rows]

    def forget_candidates(self, before_round: int, keep: Collection[str] = ()) -> None:
        """Those that were merged live on inside their heads. The last cut may not be pooled yet."""
        last = self.last_cut()
        kept = json.dumps([*keep, *([last.id] if last else [])])
        query = "DELETE FROM candidates WHERE round < ? AND id NOT IN (SELECT value FROM json_each(?))"
        self._db.write(query, before_round, kept)

    def own_work(self) -> tuple[int, int]:
        """The work that this node has cut, and how much of that is on the chain."""
        cut = self._db.value("SELECT value FROM counters WHERE name = 'cut_work'") or 0
        if (tip := self.tip()) and tip.signed.head.tally:
            counted = tip.signed.head.tally.of(self._peer_id)
            return cut, counted.work if counted else 0
        return cut, self._survey()[1]

    def next_offset(self) -> int:
        """Where this node's next candidate begins. The tip knows more if the home came from a backup."""
        last, tip = self.last_cut(), self.tip()
        counted = tip.signed.head.counted.of(self._peer_id) if tip else None
        return max(last.span[1] if last else 0, counted.end if counted else 0)

    def _survey(self) -> tuple[int, int]:
        """The round just above the chain's highest gap, and the own work. It reads only what is new."""
        start, head_id, work, lowest = self._settled
        rows = self._db.rows("SELECT round, head, own_work FROM chain WHERE round >= ? ORDER BY round", start)
        is_rewritten = not rows or rows[0][:2] != (start, head_id)  # by a deep reorg, or a rollback
        if start and (is_rewritten or (lowest and not self._begins_at(lowest))):
            self._settled = _Survey()
            return self._survey()
        expected = start
        for round_, head_id, own_work in rows:
            if round_ != expected:
                lowest = round_
            if round_ <= rows[-1][0] - _UNSETTLED_ROUNDS:
                self._settled = _Survey(round_, head_id, work, lowest)
            work, expected = work + own_work, round_ + 1
        return lowest, work

    def _begins_at(self, round_: int) -> bool:
        """Whether the chain has this round, and not the one before."""
        return self._db.rows("SELECT round FROM chain WHERE round IN (?1 - 1, ?1)", round_) == [(round_,)]

    def _entries(self, clause: str, *values: int) -> Iterator[ChainEntry]:
        for record, adopted_at, eval_loss, pinned, wins in self._db.rows(f"{_CHAIN} {clause}", *values):
            yield ChainEntry(_decode_head(record), adopted_at, eval_loss, bool(pinned), wins)

    def _insert_head(self, db: Connection, signed: SignedHead) -> None:
        row = (signed.head.id, signed.head.round, signed.head.weights.id, signed.encode())
        db.execute("INSERT OR IGNORE INTO heads (id, round, weights, record) VALUES (?, ?, ?, ?)", row)

    def _adopt(self, db: Connection, signed: SignedHead) -> None:
        self._insert_head(db, signed)
        db.execute("UPDATE heads SET adopted_at = ? WHERE id = ?", (time.time(), signed.head.id))
        db.execute("DELETE FROM chain WHERE round > ?", (signed.head.round,))
        self._link(db, signed)
        self._link_ancestors(db, signed)

    def _set_displaced(self, db: Connection, heads: tuple[str, ...]) -> None:
        db.execute("DELETE FROM facts WHERE name = 'displaced'")
        if heads:
            db.execute("INSERT INTO facts VALUES ('displaced', ?)", (_Displaced(heads=heads).encode(),))

    def _link(self, db: Connection, signed: SignedHead) -> None:
        own = sum(s.candidate.work for s in signed.candidates if s.candidate.author == self._peer_id)
        db.execute("INSERT OR REPLACE INTO chain VALUES (?, ?, ?)", (signed.head.round, signed.head.id, own))

    def _link_ancestors(self, db: Connection, signed: SignedHead) -> Head | None:
        """Rewrite the chain under a head until it meets the old one. Else returns where the records end."""
        while (head := signed.head).round > 0:
            if db.execute(
                "SELECT 1 FROM chain WHERE round = ? AND head = ?", (head.round - 1, head.parent)
            ).fetchone():
                break
            row = db.execute(
                "SELECT record FROM heads WHERE id = ? AND round = ?", (head.parent, head.round - 1)
            ).fetchone()
            if row is None:
                db.execute("DELETE FROM chain WHERE round = ?", (head.round - 1,))
                return head
            signed = _decode_head(row[0])
            self._link(db, signed)
        return None
