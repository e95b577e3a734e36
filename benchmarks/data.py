"""The figures in docs/measurements.md: `python -m benchmarks.data [large] [shares] [daemons]`."""

import gzip
import json
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean

from p2pd.core.config import DataSettings
from p2pd.data.dataset import Dataset
from p2pd.data.spool import Spool, spooling
from tests.data.sharing import distinct_share
from tests.harness import Cluster, environment, until

GIGABYTE = 10**9
PARAGRAPHS = [" ".join(p.split()) for text in topics.values() for p in text.split("\n\n") if len(p) > 200]
# Notes the records of each batch, and makes steps take a steady time whatever the load.
JOURNAL = """
import os, re, sys, time
if "p2pd.learner" in sys.orig_argv:
    from p2pd.learner.builtin.tiny import tiny_tokenizer
    from p2pd.learner.builtin.trainer import Trainer
    def step(trainer, batches, real=Trainer.step, tokenizer=tiny_tokenizer()):
        with open(os.environ["JOURNAL"], "a") as journal:
            print(*re.findall(r"#([0-9]+);", tokenizer.decode(batches[0].flatten())), file=journal)
        time.sleep(0.2)
        return real(trainer, batches)
    Trainer.step = step
"""


def write(path, size_bytes):
    line = (lambda text: json.dumps({"text": text})) if "jsonl" in path.name else (lambda text: text + "\n")
    if "csv" in path.name:
        line = lambda text: '1,"' + text.replace('"', '""') + '"'  # noqa: E731
    chunk = "".join(line(text) + "\n" for text in PARAGRAPHS).encode()
    packed = gzip.compress if path.suffix == ".gz" else bytes
    with path.open("wb") as file:
        file.write(packed(b"id,text\n" if "csv" in path.name else b""))
        file.writelines([packed(chunk)] * max(1, size_bytes // len(chunk)))


def usage(pid):
    """CPU seconds, and peak resident megabytes."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    peak = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return sum(map(int, ticks)) / 100, int(peak) / 1000


def large(folder):
    for name, size_bytes in (("small.jsonl", 0), ("large.jsonl", GIGABYTE), ("large.csv.gz", GIGABYTE)):
        write(file := folder / name, size_bytes)
        cluster = Cluster(Path(tempfile.mkdtemp(dir=folder)))
        try:
            node = cluster.found("--data", file, model={"source": "tiny"}, rounds={"window": "1h"})
            began = time.monotonic()
            pid = node.start().wait(lambda status: status["learner"]["steps"])["learner"]["pid"]
            cpu_s, peak = usage(pid)
            print(
                f"{name}: first step in {time.monotonic() - began:.1f} s, {cpu_s:.1f} s of CPU; {peak:.0f} MB"
            )
            node.cli("pause")
            for writer in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                with suppress(OSError, IndexError):  # until it has ended
                    while True:
                        cpu_s, peak = usage(writer)
                        time.sleep(0.2)
                size = (node.home / "learner/data.sqlite").stat().st_size
                print(f"  the writer: {cpu_s} s of CPU; {peak:.0f} MB; {size / 1e6:.0f} MB on disk")
        finally:
            cluster.close()
            file.unlink()


def shares(folder):
    (file := folder / "numbers.jsonl").write_text("".join(f'{{"text": "{n:08}"}}\n' for n in range(8192)))
    with spooling(Dataset(str(file), DataSettings()), folder / "spool", 8), Spool(folder / "spool") as spool:
        spool.block(1 << 40)
        for speeds in ([1] * 4, [1, 2, 3, 4], [1] * 8):
            for rounds in (1, 3, 10, 30):
                found = [distinct_share(spool, speeds, rounds, seed) for seed in range(10)]
                print(
                    f"speeds {speeds}, {rounds} rounds a pass: mean {mean(found):.1%}, least {min(found):.1%}"
                )


def daemons(folder, records=20_000):
    draw = random.Random(0)
    texts = (f"#{number}; {draw.choice(PARAGRAPHS)[:12]}" for number in range(records))
    (file := folder / "shared.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (folder / "sitecustomize.py").write_text(JOURNAL)
    journal, cluster = folder / "journal", Cluster(folder)
    env = environment() | {"JOURNAL": str(journal)}
    env["PYTHONPATH"] += f":{folder}"
    run = {"train": {"sequence_length": 128}, "rounds": {"window": "3s", "min_peers": 4}}
    try:
        for index in range(4):
            node = (
                cluster.join("--data", file)
                if index
                else cluster.found("--data", file, model={"source": "tiny"}, **run)
            )
            node.daemon = node.spawn("-m", "p2pd", "run", "--home", node.home, env=env)
            node.wait_until_up()

        def epoch():
            time.sleep(1)
            seen = journal.read_text().split() if journal.exists() else []
            return len(seen) >= records and seen[:records]

        seen = until(epoch, "one epoch", 900)
        print(f"four daemons: {len(set(seen)) / records:.1%} distinct, in {node.status()['round']} rounds")
    finally:
        cluster.close()


if __name__ == "__main__":
    for part in sys.argv[1:] or ("large", "shares", "daemons"):
        with tempfile.TemporaryDirectory() as scratch:
            {"large": large, "shares": shares, "daemons": daemons}[part](Path(scratch))
