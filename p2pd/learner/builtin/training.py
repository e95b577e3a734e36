"""The built-in learner's loop."""

import logging
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from p2pd.core.canonical import digest
from p2pd.core.home import Home
from p2pd.core.learning import require_reference
from p2pd.data.held_out import held_out_rows
from p2pd.data.mixing import held_out_sets
from p2pd.data.packing import holds_pairs, work_in
from p2pd.data.spool import Spool
from p2pd.data.tokenizer import load_tokenizer, stop_ids
from p2pd.learner import host_memory
from p2pd.learner.attach import attach_hashed
from p2pd.learner.builtin.batches import Batches
from p2pd.learner.builtin.data_check import check_data, encoder_for
from p2pd.learner.builtin.evaluator import Evaluator
from p2pd.learner.builtin.fitting import Fit
from p2pd.learner.builtin.models import files_in, run_model
from p2pd.learner.builtin.resume import Bookmark
from p2pd.learner.builtin.spools import spool_files
from p2pd.learner.builtin.trainer import Trainer
from p2pd.learner.fast.overlap import can_overlap
from p2pd.learner.link import DaemonLink
from p2pd.learner.model_state import fingerprint
from p2pd.learner.ranks import Ranks, topology
from p2pd.learner.swarm import Swarm

# One bad gradient may be the batch's fault. More in a row mean that the weights are spoilt, even if finite.
_SKIPS_BEFORE_RESET = 3
# With fewer trained values, a cut takes less time than the step that its candidate would wait for.
_OVERLAP_VALUES = 1 << 27

log = logging.getLogger("p2pd")


def train(home: Home, device: torch.device, warnings: Sequence[str] = ()) -> None:
    """Train until the run is finished. With several ranks, each calls this. `status` shows the `warnings`."""
    node = home.settings()
    with DaemonLink(home) as link:
        description = link.describe()
    genesis = description.genesis
    run = description.run_settings
    settings = run.train
    assert genesis is not None and description.base_folder is not None and node.data is not None
    rank, _ = topology()
    base = files_in(Path(description.base_folder))
    new_encoder = partial(encoder_for, node, run, load_tokenizer(base), stop_ids(base))
    for notice in check_data(node, run, new_encoder()):
        if rank == 0:
            log.warning("%s", notice)
    spools = [Spool(file) for file in spool_files(home, node)]
    shares = [dataset.share for dataset in node.datasets]
    batches = Batches(spools, shares, new_encoder(), genesis.run, description.peer_id)
    held_out = []
    if sets := held_out_sets(node):
        # Neither the node nor its batch size picks them, so equal files give comparable losses.
        held_out = held_out_rows(sets, new_encoder(), settings.eval_batches * settings.batch_size)
    if any(map(holds_pairs, held_out)):
        require_reference(run.adapter, "The held-out data")
    model = run_model(genesis, base)
    with closing(Ranks()) as ranks:  # by one rank for all, while the base is still a view of its file
        base_fingerprint = ranks.decide(lambda: fingerprint(model))
    trainer = Trainer(model, settings, device, node, home.learner_folder / "plan.json")
    wishes = trainer.fit.footprint.wishes
    torch.manual_seed(int(digest("seed", [description.peer_id, rank])[:15], 16))

    exchanger = attach_hashed(model, base_fingerprint, home.path, trainer.optimizer, patience_s=0)
    with Swarm(exchanger) as swarm, closing(Ranks()) as ranks:
        trainer.swarm = swarm
        if not settings.alternate:
            exchanger.overlaps = ranks.all(_should_overlap(trainer.fit) and can_overlap(trainer.check))
        bookmark = Bookmark(home.learner_folder, genesis.id, ranks, trainer, batches)
        bookmark.restore(swarm.epoch, swarm.round)
        if not ranks.all(batches.resumed):
            batches.share(swarm, ranks)

        evaluator = Evaluator(held_out, swarm, trainer, ranks, sparing=run.rounds.window == "auto")
        head = None
        while True:
            if head != swarm.head:
                exchanger.reporter.tell_plan(trainer.fit.plan.as_reported(), [*warnings, *trainer.warnings])
                if head is not None:
                    bookmark.save(swarm.epoch, swarm.round)
                evaluator.measure_if_due()
                head = swarm.head
            if swarm.finished:
                evaluator.measure()  # `p2pd finish` may end a run on any head
                return
            step = batches.take_step(wishes.batch_rows, wishes.batches, ahead=device.type == "cuda")
            if any(map(holds_pairs, step)):
                require_reference(run.adapter, "The data")
            if (loss := trainer.step(step)) is not None:
                batches.share(swarm, ranks)
                swarm.step(work=sum(map(work_in, step)), loss=loss)
            elif trainer.skipped == _SKIPS_BEFORE_RESET:
                swarm.reset()


def _should_overlap(fit: Fit) -> bool:
    """It takes one more copy of the trained tensors in the host's memory, for each rank."""
    hardware, values = fit.footprint.hardware, fit.footprint.size.trained_values
    has_room = host_memory.available_bytes() > 2 * 4 * values * hardware.count
    return hardware.kind == "cuda" and not fit.plan.sharded and values >= _OVERLAP_VALUES and has_room
