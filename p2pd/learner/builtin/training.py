"""The built-in learner's loop. Once attached, it uses only what a user's script may use."""

import logging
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
from p2pd.learner.attach import attach
from p2pd.learner.builtin.batches import Batches
from p2pd.learner.builtin.data_check import check_data, encoder_for
from p2pd.learner.builtin.models import files_in, run_model
from p2pd.learner.builtin.resume import Bookmark
from p2pd.learner.builtin.spools import spool_files
from p2pd.learner.builtin.time_share import TimeShare
from p2pd.learner.builtin.trainer import Trainer
from p2pd.learner.link import DaemonLink
from p2pd.learner.ranks import Ranks, topology

# One bad gradient may be the batch's fault. More in a row mean that the weights are spoilt, even if finite.
_SKIPS_BEFORE_RESET = 3

log = logging.getLogger("p2pd")


def train(home: Home, device: torch.device) -> None:
    """Train until the run is finished. With several ranks, each calls this."""
    node = home.settings()
    with DaemonLink(home) as link:
        description = link.describe()
    genesis, settings = description.genesis, description.run_settings.train
    assert genesis is not None and description.base_folder is not None and node.data is not None
    rank, _ = topology()
    rows, run = node.batch_size or settings.batch_size, description.run_settings
    base = files_in(Path(description.base_folder))
    new_encoder = partial(encoder_for, node, run, load_tokenizer(base), stop_ids(base))
    for notice in check_data(node, run, new_encoder()):
        if rank == 0:
            log.warning("%s", notice)
    spools, shares = list(map(Spool, spool_files(home, node))), [each.share for each in node.datasets]
    batches = Batches(spools, shares, new_encoder(), genesis.run, description.peer_id)
    held_out: list[torch.Tensor] = []
    if sets := held_out_sets(node):
        # Neither the node nor its batch size picks them, so equal files give comparable losses.
        sample = held_out_rows(sets, new_encoder(), settings.eval_batches * settings.batch_size)
        held_out = [batch for part in sample for batch in torch.split(torch.from_numpy(part), rows)]
        sample_id = digest("rows", b"".join(part.tobytes() for part in sample))
    if any(map(holds_pairs, held_out)):
        require_reference(run.adapter, "The held-out data")
    trainer = Trainer(run_model(genesis, base), settings, device)
    torch.manual_seed(int(digest("seed", [description.peer_id, rank])[:15], 16))

    with (
        attach(trainer.model, home.path, trainer.optimizer, patience_s=0) as swarm,
        closing(Ranks()) as ranks,
    ):
        trainer.swarm = swarm
        bookmark = Bookmark(home.learner_folder, genesis.id, ranks, trainer, batches)
        bookmark.restore(swarm.epoch, swarm.round)
        if not ranks.all(batches.resumed):
            batches.share(swarm, ranks)

        def evaluate() -> None:
            with swarm.at_head():
                loss, wins = trainer.held_out_figures(held_out)
            swarm.record_eval_loss(loss, sample_id, wins=wins)

        head, evaluating = None, TimeShare(ranks)
        has_short_rounds = description.run_settings.rounds.window == "auto"
        while True:
            if head != swarm.head:
                if head is not None:
                    bookmark.save(swarm.epoch, swarm.round)
                if held_out and has_short_rounds and swarm.progress != 1:
                    evaluating.run_if_due(evaluate)
                elif held_out:
                    evaluate()
                head = swarm.head
            if swarm.finished:
                return
            step = [batches.take(rows) for _ in range(settings.gradient_accumulation)]
            if any(map(holds_pairs, step)):
                require_reference(run.adapter, "The data")
            if (loss := trainer.step(step)) is not None:
                batches.share(swarm, ranks)
                swarm.step(work=sum(map(work_in, step)), loss=loss)
            elif trainer.skipped == _SKIPS_BEFORE_RESET:
                swarm.reset()
