"""`p2pd inspect`, `convert` and `merge`, which work on tensor files and need no daemon."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from p2pd.cli.common import ForceOption, HomeOption, JsonOption, say
from p2pd.core.errors import UsageError
from p2pd.core.text import size_text

KeyOption = Annotated[
    str | None,
    typer.Option("--key", metavar="NAME", help="Which state dict to take from a torch checkpoint."),
]
LimitOption = Annotated[
    str,
    typer.Option("--max-expanded", metavar="SIZE", help="Refuse a compressed file that expands past this."),
]
_LIMIT = "1GiB"


def inspect(
    first: Annotated[
        str,
        typer.Argument(
            metavar="FILE|HEAD", help="A tensor file, a model's folder, `tip`, a round or a head's id."
        ),
    ],
    second: Annotated[str | None, typer.Argument(metavar="[OTHER]", help="Another, to compare with.")] = None,
    chunks: Annotated[bool, typer.Option("--chunks", help="List every chunk.")] = False,
    key: KeyOption = None,
    max_expanded: LimitOption = _LIMIT,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's tensors, hashes and chunks. Given two, show what differs and by how much."""
    from p2pd.cli.tensors import inspection
    from p2pd.cli.tensors.tensor_io import reader

    source = reader(key, max_expanded)
    subject = inspection.find(first, source, home)
    if second is None:
        inspection.show(subject, chunks, as_json)
    else:
        inspection.compare(subject, inspection.find(second, source, home), as_json)


def convert(
    source: Annotated[
        Path, typer.Argument(metavar="IN", help="A tensor file, an index of shards, or a model's folder.")
    ],
    out: Annotated[
        Path,
        typer.Argument(
            metavar="OUT",
            help="Ends in .safetensors, .bpk, .mpk, .json, .bin or .pt; the last four may add .gz.",
        ),
    ],
    precision: Annotated[
        Literal["full", "half"], typer.Option(help="Half narrows float32 and float64 to float16.")
    ] = "full",
    key: KeyOption = None,
    max_expanded: LimitOption = _LIMIT,
    force: ForceOption = False,
) -> None:
    """Write a model's tensors in the format that OUT's extension names."""
    from p2pd import weights
    from p2pd.cli.tensors.tensor_io import progress_bar, reader, writable

    target = writable(out, force)
    tensors = reader(key, max_expanded).file(source).tensors
    with progress_bar("Converting", tensors.size) as progress:
        weights.save(tensors, target, precision=precision, force=force, progress=progress)
    say(f"Wrote {target}: {len(tensors):,} tensors, {size_text(target.stat().st_size)}.")


def _weighted(argument: str) -> tuple[Path, float]:
    if ":" not in argument or Path(argument).exists():
        return Path(argument), 1.0
    name, _, weight = argument.rpartition(":")
    try:
        return Path(name), float(weight)
    except ValueError:
        raise UsageError(
            "bad_weight",
            f"`{weight}` in `{argument}` is no number.",
            "Write a candidate as FILE:WEIGHT, like a.pt:0.5.",
        ) from None


def merge(
    candidates: Annotated[
        list[str],
        typer.Argument(
            metavar="CANDIDATE:WEIGHT...", help="Models trained from the base. The weight defaults to 1."
        ),
    ],
    base: Annotated[Path, typer.Option("--base", metavar="FILE", help="The model that they started from.")],
    out: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Its extension names the format.")
    ],
    root_ema: Annotated[
        float, typer.Option(metavar="DECAY", help="How far to move from the base to the merge, from 0 to 1.")
    ] = 1.0,
    key: KeyOption = None,
    max_expanded: LimitOption = _LIMIT,
    force: ForceOption = False,
) -> None:
    """Merge models by their weighted changes to a base. Integer and boolean tensors stay the base's."""
    from p2pd import weights
    from p2pd.cli.tensors.tensor_io import progress_bar, reader, writable
    from p2pd.tensors import merge as merging
    from p2pd.tensors.container import about

    target, named = writable(out, force), [_weighted(argument) for argument in candidates]
    merging.require_decay(root_ema)
    for path, weight in named:
        with about(path):
            merging.require_weight(weight)
    source = reader(key, max_expanded)
    start, weighted = source.file(base).tensors, []
    for path, weight in named:
        weighted.append((source.file(path).tensors, weight))
        if weight:
            with about(path):
                merging.require_fit(start, weighted[-1][0])
    with progress_bar("Merging", start.size) as progress:
        weights.merge_to_file(start, weighted, target, root_ema=root_ema, force=force, progress=progress)
    counted = len([path for path, weight in named if weight > 0])
    say(f"Wrote {target}: {counted} of {len(named)} candidates merged, {size_text(target.stat().st_size)}.")
