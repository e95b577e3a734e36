"""`python -m benchmarks.gpu.part NAME FOLDER DEVICE...`: one part of `make gpu-check`, in its own process."""

import importlib.metadata
import json
import sys
import traceback
from pathlib import Path

from p2pd.core.errors import P2pdError
from p2pd.learner.libraries import tame_libraries


def machine(folder):
    """As `p2pd doctor` looks at it. The other parts use the devices that this one finds."""
    from p2pd.learner.gpus.choice import working_devices
    from p2pd.learner.gpus.machine import survey

    choice = working_devices(())
    (folder.parent / "devices.json").write_text(json.dumps(choice.names))
    found = {f"cuda:{card.index}": f"{card.name}, {card.total_bytes / 1e9:.1f} GB" for card in choice.cards}
    found |= {"Driver": survey().driver} if found else {"GPU": "none"}
    found["Python"] = sys.version.split()[0]
    return found | {
        name: importlib.metadata.version(name) for name in ("torch", "transformers", "peft", "bitsandbytes")
    }


def figures_of(name, folder, devices):
    """Each is a function that gives its figures, or fails. The slow imports wait until they are needed."""
    import torch

    device = torch.device(devices[0])
    if name == "machine":
        return machine(folder)
    if name in ("stock", "ours"):
        from benchmarks.gpu import race

        return getattr(race, name)(device, folder.parent)
    if name.startswith("swarm-"):
        from benchmarks.gpu.swarms import two_daemons

        return two_daemons(name.removeprefix("swarm-"), folder, devices)
    from benchmarks.gpu import fast_paths

    if name == "overlap":
        return fast_paths.overlap(device, folder)
    return getattr(fast_paths, name.replace("-", "_"))(device)


def main(names, shared, devices):
    """Parts that are quick share a process. Each leaves its result as soon as it has one."""
    for name in names:
        (folder := shared / name).mkdir()
        try:
            result = {"figures": figures_of(name, folder, devices)}
        except P2pdError as error:
            result = {"error": str(error)}
        except Exception:  # noqa: BLE001 - the report has it, and the next part goes on
            result = {"error": traceback.format_exc()}
        (shared / f"{name}.result").write_text(json.dumps(result))


if __name__ == "__main__":
    tame_libraries()
    main(sys.argv[1].split(","), Path(sys.argv[2]), sys.argv[3:])
