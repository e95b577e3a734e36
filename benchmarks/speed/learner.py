"""A PyTorch learner whose steps sleep, as a CPU does beside a GPU. Cuts and adopts are the real ones."""

import argparse
import json
import time

import torch

import p2pd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home")
    parser.add_argument("size_bytes", type=int)
    parser.add_argument("--tensor-bytes", type=int, default=4_000_000)
    parser.add_argument("--step-s", type=float, default=0.01)
    parser.add_argument("--leave", action="store_true", help="make the genesis, and train nothing")
    options = parser.parse_args()
    torch.seed()
    parts = max(1, options.size_bytes // options.tensor_bytes)
    model = torch.nn.ParameterList(torch.rand(options.size_bytes // 4 // parts) for _ in range(parts))
    with p2pd.attach(model, options.home) as swarm, torch.no_grad():
        round_, moved = swarm.round, False
        adopted_at = time.time()
        while not (swarm.finished or options.leave):
            # Once a round, and not while other learners on these cores may still be adopting.
            if not moved and time.time() > adopted_at + 1:
                noise, moved = torch.randn_like(model[0]), True
                for index, tensor in enumerate(model):
                    tensor.add_(noise.roll(index), alpha=1e-3)
            time.sleep(options.step_s)
            swarm.step(work=1)
            if swarm.round != round_:
                round_, moved, adopted_at = swarm.round, False, time.time()
                print(json.dumps({"event": "learner adopted", "round": round_, "at": adopted_at}), flush=True)


if __name__ == "__main__":
    main()
