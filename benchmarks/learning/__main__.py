"""One node, synchronous data-parallel training and a swarm, at equal steps for each node.

It runs on one core. The parts `smollm2` and `overhead` download that model.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.learning import chart, daemons, overhead
from benchmarks.learning.lab import Lab
from benchmarks.learning.report import TASKS, Report
from benchmarks.learning.text import Corpus, python_text
from benchmarks.learning.trial import Trial

_PARTS: dict[str, Callable[[Report, Lab], None]] = {
    "scratch": lambda report, _: report.headline("scratch"),
    "lora": lambda report, _: report.headline("lora"),
    "models": lambda report, _: report.untuned(["wide", "glyphs"]),
    "smollm2": lambda report, _: report.untuned(["smollm2"]),
    "nodes": lambda report, _: report.scenarios("scratch"),
    "same": lambda report, _: report.nothing_to_share(),
    "variations": lambda report, _: report.variations(),
    "rounds": lambda report, _: report.rounds(),
    "late": lambda report, _: report.late_work(),
    "partition": lambda report, _: report.partitions(),
    "gain": lambda report, _: report.gain_caps(),
    "stripes": lambda report, _: report.stripes(),
    "alternate": lambda report, _: report.lora_errors(),
    "overhead": lambda _, lab: overhead.report(lab.corpus),
    "daemons": lambda report, lab: daemons.compare(report, lab.task("scratch")),
}


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(_PARTS)}; by default all")
    parser.add_argument("--text", type=Path, help="a UTF-8 file, in place of Python's own documentation")
    parser.add_argument("--steps", type=int, default=Trial(task="lora").steps, help="for each node")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--cache", type=Path, help="keep results here, and reuse them even if the code changed"
    )
    parser.add_argument("--svg", type=Path, help="draw the loss curves")
    arguments = parser.parse_args(command_line)
    if unknown := set(arguments.parts) - set(_PARTS):
        parser.error(f"{min(unknown)} is none of {', '.join(_PARTS)}")
    if arguments.seeds < 1 or arguments.steps < 1200 or arguments.steps % 1200:
        parser.error("it takes one seed or more, and a multiple of 1200 steps, so that all rounds are whole")
    try:
        corpus = Corpus.of(arguments.text.read_text("utf-8") if arguments.text else python_text())
    except (OSError, ValueError) as error:
        parser.error(f"cannot use the text: {error}")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="p2pd-learning-") as folder:
        lab = Lab(corpus, arguments.cache or Path(folder), base_steps=arguments.steps * 5 // 3)
        report = Report(lab, Trial(task="lora", steps=arguments.steps), arguments.seeds)
        for part in arguments.parts or _PARTS:
            _PARTS[part](report, lab)
        if arguments.svg:
            arguments.svg.write_text(
                chart.draw({title: report.curves(task) for task, title in TASKS.items()})
            )


if __name__ == "__main__":
    main()
