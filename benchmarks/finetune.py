"""Fine-tune SmolLM2-135M in a real swarm, and judge the export with stock transformers and PEFT.

    python -m benchmarks.finetune [lora] [nf4]

These are the runs in `configs/`, with smaller batches and windows so that they fit two CPU cores.
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

from p2pd.learner.libraries import tame_libraries
from tests.harness import Cluster, finish
from tests.texts import write_text

NODES = {"lora": 3, "nf4": 2}


def measure(name, cluster):
    tame_libraries()
    import torch
    import transformers
    from peft import PeftModel

    from tests.learner.test_swarms import example, held_out_loss

    run = example(name, train={"batch_size": 1, "sequence_length": 64}, rounds={"window": "15s", "count": 6})
    texts, out = (
        [write_text(cluster.folder / f"{part}.txt", part) for part in range(4)],
        cluster.folder / "out",
    )
    nodes = [cluster.found("--data", texts[0], **run).start()]
    nodes += [cluster.join("--data", text).start() for text in texts[1 : NODES[name]]]
    nodes[0].wait(lambda status: status["round"], "the first round", timeout_s=900)
    nodes[0].wait_round(run["rounds"]["count"])
    last, heads = finish(nodes), nodes[0].heads()
    sent_bytes = sum(peer["sent_bytes"] for peer in nodes[-1].peers())
    nodes[-1].cli("export", out, "--with-base")

    def base():
        # Anew each time: on some CPUs bitsandbytes repacks a model's weights as it evaluates it.
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(out / "base", dtype=torch.float32, device_map="cpu")

    before = held_out_loss(base(), out, Path(texts[3]))
    after = held_out_loss(PeftModel.from_pretrained(base(), out), out, Path(texts[3]))
    whole = sum(len({each["peer_id"] for each in head["candidates"]}) == len(nodes) for head in heads)
    sizes = [
        (out / file).stat().st_size / 1e6 for file in ("base/model.safetensors", "adapter_model.safetensors")
    ]
    print(
        f"{name}: {len(nodes)} nodes hold artifact {last['artifact'][:12]}."
        f" {whole} of {last['round']} rounds have every node's work, {heads[-1]['work']:,} tokens in all."
        f" Held-out loss {before:.3f} to {after:.3f}."
        f" Base {sizes[0]:.1f} MB, adapter {sizes[1]:.1f} MB; the last joiner sent {sent_bytes / 1e6:.1f} MB."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=", ".join(NODES))
    names = parser.parse_args().runs or list(NODES)
    if unknown := set(names) - set(NODES):
        parser.error(f"there is no run {min(unknown)}; choose from {', '.join(NODES)}")
    for name in names:
        with (
            tempfile.TemporaryDirectory(prefix="p2pd-finetune-") as folder,
            closing(Cluster(Path(folder))) as made,
        ):
            measure(name, made)


if __name__ == "__main__":
    main()
