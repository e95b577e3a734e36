"""The built-in learner's loop. Once attached, it uses only what a user's script may use."""

from contextlib import closing
from pathlib import Path

import torch

from p2pd.core.canonical import digest
from p2pd.core.home import Home
from p2pd.data.dataset import Dataset
from p2pd.data.packing import held_out_rows, work_in
from p2pd.data.spool import Spool
from p2pd.data.tokenizer import load_tokenizer
from p2pd.learner.attach import attach
from p2pd.learner.builtin.batches import Batches, spool_file
from p2pd.learner.builtin.models import files_in, run_model
from p2pd.learner.builtin.resume import Bookmark
from p2pd.learner.builtin.time_share import TimeShare
from p2pd.learner.builtin.trainer import Trainer
from p2pd.learner.link import DaemonLink
from p2pd.learner.ranks import Ranks, topology

# One bad gradient may be the batch's fault. More in a row mean that the weights are spoilt, even if finite.
_SKIPS_BEFORE_RESET = 3


def train(home: Home, device: torch.device) -> None:
    """Train until the run is finished. With several ranks, each calls this."""
    node = home.settings()
    with DaemonLink(home) as link:
        description = link.describe()
    genesis, settings = description.genesis, description.run_settings.train
    assert genesis is not None and description.base_folder is not None and node.data is not None
    rank, _ = topology()
    rows, length = node.batch_size or settings.batch_size, settings.sequence_length
    base = files_in(Path(description.base_folder))
    tokenizer = load_tokenizer(base)
    batches = Batches(
        Spool(spool_file(home)), tokenizer, length, genesis.run, description.peer_id, node.skip_bad_records
    )
    held_out: tuple[torch.Tensor, ...] = ()
    if node.eval_data:
        # Neither the node nor its batch size picks them, so equal files give comparable losses.
        wanted = settings.eval_batches * settings.batch_size
        sample = held_out_rows(Dataset(node.eval_data, node), tokenizer, wanted, length)
        held_out, sample_id = torch.split(torch.from_numpy(sample), rows), digest("rows", sample.tobytes())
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
            swarm.evaluate(lambda: trainer.mean_loss(held_out), sample_id)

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
            if (loss := trainer.step(step)) is not None:
                batches.share(swarm, ranks)
                swarm.step(work=sum(map(work_in, step)), loss=loss)
            elif trainer.skipped == _SKIPS_BEFORE_RESET:
                swarm.reset()
