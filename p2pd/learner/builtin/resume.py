"""What a learner keeps across a restart besides the tip: its optimizer, RNG and place in the data.

Each rank has its own file. It is a convenience, so one that is missing, damaged or stale is passed over.
"""

import logging
import pickle
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import ValidationError

from p2pd.core.canonical import Count, Id, Record
from p2pd.core.errors import P2pdError
from p2pd.core.files import replacing
from p2pd.learner.builtin.batches import Batches, Position
from p2pd.learner.builtin.time_share import TimeShare
from p2pd.learner.builtin.trainer import Trainer
from p2pd.learner.ranks import Ranks, is_sharded, laid_out_like, local

# Older moments describe gradients at weights that the run has long left.
MAX_ROUNDS_BEHIND = 8

log = logging.getLogger("p2pd")


class _Header(Record):
    version: Literal[1] = 1
    genesis: Id
    ranks: Count
    device: str
    epoch: Count
    round: Count
    warm_steps: Count
    position: Position


class Bookmark:
    """Owns one rank's file, and when it is next written. `save` and `restore` are collective."""

    def __init__(self, folder: Path, genesis: str, ranks: Ranks, trainer: Trainer, batches: Batches) -> None:
        self._file = folder / f"rank-{ranks.rank}.pt"
        self._genesis, self._ranks, self._device = genesis, ranks, trainer.device
        self._trainer, self._batches = trainer, batches
        self._saving = TimeShare(ranks)
        for draft in folder.glob(f".{self._file.name}.*.tmp"):
            draft.unlink()

    def save(self, epoch: int, round_: int) -> None:
        """Does nothing while the last save is recent, so that saving takes 5% of the time at most."""
        self._saving.run_if_due(lambda: self._write(epoch, round_))

    def _write(self, epoch: int, round_: int) -> None:
        header = _Header(
            genesis=self._genesis,
            ranks=self._ranks.size,
            device=self._device.type,
            epoch=epoch,
            round=round_,
            warm_steps=self._trainer.warm_steps,
            position=self._batches.position,
        )
        optimizer = self._trainer.optimizer.state_dict()
        states = optimizer["state"].items()
        sharded = [(i, name) for i, state in states for name, value in state.items() if is_sharded(value)]
        record = {
            "header": header.model_dump_json(),
            "rng": torch.cuda.get_rng_state() if self._device.type == "cuda" else torch.get_rng_state(),
            "optimizer": optimizer | {"state": {index: _own_part(state) for index, state in states}},
            "sharded": sharded,
        }
        try:
            with replacing(self._file, 0o600) as draft:
                torch.save(record, draft)
        except (OSError, RuntimeError) as error:
            log.warning("Cannot write %s, so a restart would warm up again: %s", self._file, error)

    def restore(self, epoch: int, round_: int) -> None:
        header, record = self._read()
        if header and (header.genesis, header.ranks) != (self._genesis, self._ranks.size):
            header = None
        if header:
            self._batches.seek(header.position)
        if header and header.device == self._device.type:
            set_rng_state = torch.cuda.set_rng_state if self._device.type == "cuda" else torch.set_rng_state
            set_rng_state(record["rng"])
        moment = (header.epoch, header.round, header.warm_steps) if header else None
        # A crash between two ranks' saves leaves them with the state of different steps.
        if len(set(self._ranks.gather(moment))) > 1 or header is None:
            return
        if header.epoch != epoch or abs(round_ - header.round) > MAX_ROUNDS_BEHIND:
            return
        try:
            self._restore_optimizer(record)
        except (P2pdError, ValueError) as error:
            log.warning("The optimizer starts afresh, since %s does not fit: %s", self._file, error)
            return
        self._trainer.warm_steps = header.warm_steps
        if self._ranks.leads:
            log.warning("Resumed with the optimizer state of round %d.", header.round)

    def _restore_optimizer(self, record: dict[str, Any]) -> None:
        optimizer, saved = self._trainer.optimizer, record["optimizer"]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if record["sharded"] and not self._trainer.fit.plan.sharded:
            raise ValueError("it was saved by sharded ranks")
        if isinstance(optimizer, torch.optim.AdamW):
            if saved["state"] and self._trainer.fit.plan.sharded and not record["sharded"]:
                raise ValueError("it was saved by ranks that were not sharded")
            for group in saved["param_groups"]:  # release 0.1.0 saved that its optimizer was not
                group["fused"] = True
        for index, name in record["sharded"]:
            saved["state"][index][name] = laid_out_like(saved["state"][index][name], parameters[index])
        optimizer.load_state_dict(saved)

    def _read(self) -> tuple[_Header | None, dict[str, Any]]:
        try:
            record = torch.load(self._file, map_location="cpu", weights_only=True)
            return _Header.model_validate_json(record["header"]), record
        except FileNotFoundError:
            return None, {}
        except (OSError, RuntimeError, EOFError, LookupError, TypeError, pickle.PickleError, ValidationError):
            log.warning("%s is damaged, or from another release. The learner starts afresh.", self._file)
            return None, {}


def _own_part(state: dict[str, Any]) -> dict[str, Any]:
    return {name: local(value) if isinstance(value, torch.Tensor) else value for name, value in state.items()}
