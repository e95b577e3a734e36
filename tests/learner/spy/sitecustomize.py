"""Python imports this at start-up when `watched.py` puts it on the path. It touches learners only.

Each rank notes every step in `HOME.journal`, and suffers the fault named in `HOME.fault-RANK`, once.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

_REST_S = 0.1  # a tiny model would else keep a core busy, and starve the processes that are starting


def watch(home: Path) -> None:
    import torch
    from blake3 import blake3

    from p2pd.learner.builtin.trainer import Trainer
    from p2pd.learner.model_state import frozen_weights
    from p2pd.learner.ranks import local, topology

    def hash_of(*tensors):
        hasher = blake3()
        for tensor in tensors:
            hasher.update(local(tensor).cpu().contiguous().view(torch.uint8).numpy().tobytes())
        return hasher.hexdigest()[:16]

    def suffer(fault, model):
        if fault == "memory":
            torch.empty(1 << 60, dtype=torch.uint8)
        for parameter in model.parameters():
            if parameter.requires_grad:
                local(parameter).fill_(float(fault))

    def step(trainer, batches, real_step=Trainer.step):
        rank = topology()[0]
        trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        entry = {
            "pid": os.getpid(),
            "rank": rank,
            "optimizer": type(trainer.optimizer).__name__,
            "warm_steps": trainer.warm_steps if trainer.optimizer.state else 0,
            "batch": hash_of(*batches),
            "rng": hash_of(torch.get_rng_state()),
            "frozen": hash_of(*frozen_weights(trainer.model).values()),
            "sum": sum(float(local(parameter).double().sum()) for parameter in trainable),
            "kernels": sys.modules.get("kernels") is not None,
        }
        with home.with_suffix(".journal").open("a") as journal:
            journal.write(json.dumps(entry) + "\n")
        if (order := home.with_suffix(f".fault-{rank}")).exists():
            fault = order.read_text()
            order.unlink()
            if fault == "kill":
                real_step(trainer, batches)  # collective, so no rank is still saving its state
                os.kill(os.getpid(), signal.SIGKILL)
            suffer(fault, trainer.model)
        time.sleep(_REST_S)
        return real_step(trainer, batches)

    Trainer.step = step


if "p2pd.learner" in sys.orig_argv:
    from p2pd.learner import libraries

    def tame_and_watch(tame=libraries.tame_libraries):
        """The trainer imports transformers, which must not come before the learner has tamed it."""
        tame()
        watch(Path(os.environ["WATCHED_HOME"]))

    libraries.tame_libraries = tame_and_watch
