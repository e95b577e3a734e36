"""A PyTorch learner whose steps sleep, as a CPU does beside a GPU. Cuts and adopts are the real ones."""

import argparse
import json
import time

import torch

import p2pd

WIDTH, RANK = 768, 8


def flat_tensors(size_bytes: int) -> torch.nn.Module:
    parts = max(1, size_bytes // 4_000_000)
    return torch.nn.ParameterList(torch.rand(size_bytes // 4 // parts) for _ in range(parts))


def adapter(size_bytes: int) -> torch.nn.Module:
    shapes = [(WIDTH, RANK), (RANK, WIDTH)] * (size_bytes // (8 * WIDTH * RANK))
    return torch.nn.ModuleList(torch.nn.Linear(*shape, bias=False) for shape in shapes)


def say(event: str, **fields: object) -> None:
    line = json.dumps({"event": event, "at": time.time(), **fields})
    print(f"{line}\n", end="", flush=True)  # in one write, since the daemon shares the log


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home")
    parser.add_argument("size_bytes", type=int)
    parser.add_argument(
        "--adapter", action="store_true", help="LoRA's matrices, and not flat tensors of 4 MB"
    )
    parser.add_argument("--step-s", type=float, default=0.01)
    parser.add_argument("--still-s", type=float, default=1.0, help="before it first moves in a round")
    parser.add_argument("--leave", action="store_true", help="make the genesis, and train nothing")
    options = parser.parse_args()
    torch.seed()
    model = adapter(options.size_bytes) if options.adapter else flat_tensors(options.size_bytes)
    tensors = list(model.parameters())
    with p2pd.attach(model, options.home) as swarm, torch.no_grad():
        round_, cuts, moved = swarm.round, swarm.cuts, False
        adopted_at = time.time()
        while not (swarm.finished or options.leave):
            # Once a round, and not while other learners on these cores may still be adopting.
            if not moved and time.time() > adopted_at + options.still_s:
                noise, moved = torch.randn(tensors[0].numel()), True
                for index, tensor in enumerate(tensors):
                    tensor.add_(noise.roll(index).view_as(tensor), alpha=1e-3)
            time.sleep(options.step_s)
            began_at = time.time()
            swarm.step(work=1)
            if swarm.cuts != cuts:
                cuts = swarm.cuts
                say("learner cut", round=round_, began_at=began_at)
            if swarm.round != round_:
                round_, moved, adopted_at = swarm.round, False, time.time()
                say("learner adopted", round=round_)


if __name__ == "__main__":
    main()
