"""From the ledger to one tracker: what has been sent, and the points that are still to go."""

import fcntl
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal, Self

from pydantic import ValidationError

from p2pd.cli.reports.loaded_run import flat_settings
from p2pd.cli.trackers.clients import Point, TrackedRun, open_tracker
from p2pd.control import curves
from p2pd.control.client import Client
from p2pd.control.history import heads_report
from p2pd.control.messages import HeadReport, read_heads
from p2pd.core.canonical import Record, digest
from p2pd.core.config_reader import refuse_if_newer
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.files import expanded, write_atomically
from p2pd.core.home import Home
from p2pd.core.text import printable, short
from p2pd.store.store import Store

MAX_PEER_CURVES = 64
_EVAL_LAG_ROUNDS = 16  # how far behind the tip a held-out loss may come
_BATCH_ROUNDS = 256


class Sent(Record):
    """`sent.json`: how far a tracker has got, so that a restart neither repeats nor skips a round."""

    version: Literal[1] = 1
    remote_id: str | None = None
    round: int = -1
    eval_round: int = -1
    labels: dict[str, str] = {}  # noqa: RUF012 - by peer id; a peer that is renamed keeps its curves


class Feed:
    """Owns one epoch's run in one tracker. A rollback takes rounds back, so it starts another."""

    def __init__(self, home: Home, store: Store, kind: str, where: str) -> None:
        self._home, self._store, self._kind, self._where = home, store, kind, where
        manifest, identity = store.ledger.run.manifest, home.identity()
        self.epoch = store.find_head().head.epoch
        rollback = f"-rollback{self.epoch}" if self.epoch else ""
        self.run_number, self._run = manifest.number, manifest.id
        name = label(manifest.settings.name) + (f"-run{manifest.number}" if manifest.sequel else "")
        self.name = f"{name}-{manifest.id[:6]}-{short(identity.peer_id)}{rollback}"
        self.folder = home.path / "trackers" / f"{kind}-{digest('tracker', where)[:8]}" / self.name
        if kind == "tensorboard":  # so that removing the files starts them anew
            self.folder = home.path / expanded(where) / self.name
        self._file = self.folder / "sent.json"
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                lock = stack.enter_context((self.folder / "sent.lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise P2pdError(
                    "tracker_busy",
                    f"Another `p2pd track` sends this run to that `{self._kind}` already.",
                    "The daemon starts one for each tracker in node.toml, so there is nothing to do.",
                ) from None
            self._sent = _read(self._file)
            settings = flat_settings(self._store.ledger.run.manifest)
            run = TrackedRun(self._where, self.name, settings, self.folder, self._sent.remote_id)
            with self._calling():
                self._tracker = open_tracker(self._kind, run)
            self._save(self._sent.replace(remote_id=self._tracker.remote_id))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            if failure is None or not issubclass(failure, P2pdError):
                with self._calling():
                    self._tracker.close()

    def is_current(self) -> bool:
        """False after a rollback, and once the node has emptied this ledger for the next run."""
        tip = self._store.ledger.tip()
        return tip is not None and (tip.signed.head.run, tip.signed.head.epoch) == (self._run, self.epoch)

    def is_behind(self) -> bool:
        """It asks no tracker."""
        sent, tip = _read(self._file), self._store.ledger.tip()
        last = tip.signed.head.round if tip else -1
        return sent.round < last or bool(tip and tip.eval_loss is not None and sent.eval_round < last)

    def catch_up(self) -> int:
        """Returns how many rounds were new."""
        if (entry := self._store.ledger.tip()) is None:
            return 0
        tip = entry.signed.head
        wanted = max(0, tip.round - self._sent.round) + _EVAL_LAG_ROUNDS
        heads = read_heads(partial(heads_report, self._store), wanted)
        if not self.is_current():
            return 0
        new = len([head for head in heads if head.round > self._sent.round])
        for start in range(0, len(heads), _BATCH_ROUNDS):
            self._send(heads[start : start + _BATCH_ROUNDS], heads[start - 1] if start else None, tip.id)
        return new

    def _send(self, heads: Sequence[HeadReport], earlier: HeadReport | None, tip_id: str) -> None:
        sent, points = self._sent, []
        labels, last_round, eval_round = dict(sent.labels), sent.round, sent.eval_round
        for head in heads:
            figures: dict[str, float | None] = {}
            if head.round > sent.round:
                last_round = head.round
                figures |= _of_the_swarm(head, earlier) | _of_peers(head, labels)
                if figures["train/learning_rate"] is None and head.round and head.head == tip_id:
                    figures["train/learning_rate"] = self._own_rate()
            if head.round > sent.eval_round and head.eval_loss is not None:
                eval_round = head.round
                figures |= {"eval/loss": head.eval_loss, "eval/wins": head.eval_wins}
            known = {
                key: figure for key, value in figures.items() if (figure := curves.bounded(value)) is not None
            }
            if known:
                points.append(Point(head.round, head.adopted_at or time.time(), known))
            earlier = head
        if points:
            with self._calling():
                self._tracker.send(points)
            self._save(sent.replace(round=last_round, eval_round=eval_round, labels=labels))

    def _own_rate(self) -> float | None:
        """Candidates have none in protocol 1, or when all withhold it."""
        with suppress(P2pdError), Client(self._home) as client:
            status = client.status()
            return status.learner.learning_rate if status.run == self._run else None
        return None

    def _save(self, sent: Sent) -> None:
        write_atomically(self._file, sent.model_dump_json().encode())
        self._sent = sent

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except ModuleNotFoundError:
            raise
        except Exception as error:  # noqa: BLE001 - each client has errors of its own, and lets others through
            one_line = " ".join(str(error).split())
            cause = re.sub(r"//[^/\s]*@", "//", one_line)  # an address may hold a password
            raise P2pdError(
                "tracker_failed",
                f"`{self._kind}` failed: {printable(cause or type(error).__name__, 300).rstrip('.')}.",
                f"Check its setting, its login and its server. To start its run anew, remove {self.folder}.",
            ) from None


def label(name: str) -> str:
    """A name as part of a path or a key, in letters that mean nothing to any tracker."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:32] or "unnamed"


def _read(file: Path) -> Sent:
    try:
        return Sent.model_validate_json(file.read_bytes())
    except FileNotFoundError:
        return Sent()
    except ValidationError as error:
        refuse_if_newer(error, str(file))
        raise UsageError(
            "damaged", f"{file} is damaged.", "Remove its folder, to send the run anew."
        ) from None


def _of_the_swarm(head: HeadReport, earlier: HeadReport | None) -> dict[str, float | None]:
    return {
        "train/loss": curves.mean_loss(head),
        "train/learning_rate": curves.learning_rate(head),
        "swarm/work": float(head.work),
        "swarm/work_per_s": curves.work_per_s(head, earlier) if earlier else None,
        "swarm/trainers": float(len({each.peer_id for each in head.candidates})) or None,
    }


def _of_peers(head: HeadReport, labels: dict[str, str]) -> dict[str, float | None]:
    """Adds to `labels`. The id in each keeps a peer from writing into another's curve."""
    figures: dict[str, float | None] = {}
    for each in head.candidates:
        if each.peer_id not in labels and len(labels) < MAX_PEER_CURVES:
            labels[each.peer_id] = f"{label(each.name or '')}-{short(each.peer_id)}"
        if name := labels.get(each.peer_id):
            figures[f"peer_loss/{name}"] = each.loss
            figures[f"peer_learning_rate/{name}"] = each.learning_rate
            figures[f"peer_work_per_s/{name}"] = each.work_per_s
    return figures
