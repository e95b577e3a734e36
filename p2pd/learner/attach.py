"""`p2pd.attach`: the one door through which a training loop joins a run."""

import logging
import os
import secrets

from torch import nn
from torch.optim import Optimizer

from p2pd.control.learner_messages import Attach
from p2pd.core.errors import UsageError
from p2pd.core.home import Home
from p2pd.learner.adapters.names import is_leaf
from p2pd.learner.exchanger import Exchanger
from p2pd.learner.founding import found, require_compatible
from p2pd.learner.link import DaemonLink
from p2pd.learner.model_state import unwrap
from p2pd.learner.replica import Replica
from p2pd.learner.swarm import Swarm

PATIENCE_S = 600.0

log = logging.getLogger("p2pd")


def attach(
    model: nn.Module,
    home: str | os.PathLike[str] | None = None,
    optimizer: Optimizer | None = None,
    base_id: str | None = None,
    patience_s: float = PATIENCE_S,
) -> Swarm:
    """Make `model` the learner of the node at `home`, and return with the run's tip loaded into it.

    Waits until the run has a genesis; on the owner's node, `model` becomes the genesis if there is none.
    `optimizer` has its state cleared when the model is reset. `base_id` names the frozen weights.
    If the daemon stops, `step` waits up to `patience_s` for it to come back, and keeps the work in hand.
    Under `torch.distributed` every rank calls this, and every method of the result.

    Raises `P2pdError`, with the model unchanged, if no daemon runs or the model is not the run's.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(
            "not_a_model",
            f"`attach` takes a torch.nn.Module, not a {type(model).__name__}.",
            "Pass the model.",
        )
    return Swarm(attach_hashed(unwrap(model), None, home, optimizer, base_id, patience_s))


def attach_hashed(
    model: nn.Module,
    base_fingerprint: str | None,
    home: str | os.PathLike[str] | None,
    optimizer: Optimizer | None,
    base_id: str | None = None,
    patience_s: float = PATIENCE_S,
) -> Exchanger:
    """`attach`, for a caller that may have taken the fingerprint before it spread or rounded the base."""
    link = DaemonLink(Home.locate(home))
    try:
        while (description := link.describe()).genesis is None:
            found(link, model, base_id)
        genesis = description.genesis
        require_compatible(genesis, model, base_id, link.ranks, base_fingerprint)
        if genesis.adapter and not genesis.adapter.only_adapters and link.ranks.leads:
            other = next(spec.path for spec in genesis.exchanged if not is_leaf(spec.path))
            log.warning("`%s` is no adapter, so each round exchanges all trainable tensors.", other)
        orders = link.attach(
            Attach(
                attach_id=secrets.token_hex(8),
                schema_hash=genesis.schema_hash,
                layout_hash=genesis.layout_hash,
                base_fingerprint=genesis.base.fingerprint,
                protocol=description.protocol if description.protocol > 1 else None,
            ),
            description,
        )
        whitens = description.run_settings.merge.whitens
        replica = Replica(model, genesis.exchanged, link.ranks, whitens=whitens)
        return Exchanger(link, replica, optimizer, orders, patience_s)
    except BaseException:
        link.close()
        raise
