"""The reports of `p2pd inspect`."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from p2pd.cli.common import print_json, print_table, say
from p2pd.cli.tensors.tensor_io import progress_bar
from p2pd.core.descriptor import Descriptor
from p2pd.core.errors import UsageError
from p2pd.core.home import Home
from p2pd.core.text import printable, size_text
from p2pd.learner.adapters.names import saved_name
from p2pd.store.store import HEAD_NAME, HeadFiles, Store
from p2pd.tensors import compare as comparing
from p2pd.tensors.chunking import describe_model
from p2pd.tensors.dtypes import dtype_name
from p2pd.tensors.formats import Loaded, Reader
from p2pd.tensors.inventory import Inventory, differences
from p2pd.tensors.state import Tensors


@dataclass(frozen=True)
class Subject:
    """A file's tensors, or a head's with what the store knows of them."""

    name: str
    loaded: Loaded
    held: HeadFiles | None = None
    descriptor: Descriptor | None = None


def find(name: str, reader: Reader, home: Path | None) -> Subject:
    """A file wins over a head of the same name."""
    if Path(name).exists() or not HEAD_NAME.fullmatch(name):
        return Subject(name, reader.file(Path(name)))
    try:
        store = Store(Home.locate(home))
    except UsageError as error:
        raise UsageError(error.reason, f"`{name}` is no file, and {error.message}", error.remedy) from None
    with store:
        files = store.head_files(name)
        head, genesis = files.signed.head, files.genesis
        stored, formats = reader.file(files.weights)
        # A head's file holds each tensor once, and the genesis knows its other names.
        ties = {
            spec.path: spec.tied_to for spec in genesis.tensors if spec.tied_to and spec.tied_to in stored
        }
        return Subject(f"round {head.round}", Loaded(Tensors(stored, ties), formats), files, files.descriptor)


def _descriptors(subject: Subject) -> dict[Path, Descriptor]:
    files = {path: format for path, format in subject.loaded.files.items() if path}
    if subject.descriptor:
        return dict.fromkeys(files, subject.descriptor)
    with progress_bar("Hashing", sum(path.stat().st_size for path in files)) as progress:
        return {
            path: describe_model(path, subject.loaded.tensors, format, progress=progress)
            for path, format in files.items()
        }


def _report(subject: Subject) -> dict[str, Any]:
    tensors, held = subject.loaded.tensors, subject.held
    inventory = Inventory.of(tensors)
    hashes = held.genesis if held else inventory  # a run's hashes cover the frozen base too
    return {
        "round": held.signed.head.round if held else None,
        "head": held.signed.head.id if held else None,
        "tensor_count": inventory.tensor_count,
        "scalar_count": inventory.scalar_count,
        "precision": tensors.precision,
        "schema_hash": hashes.schema_hash,
        "layout_hash": hashes.layout_hash,
        "metadata": tensors.metadata,
        "tensors": [
            {
                "path": spec.path,
                "kind": spec.kind,
                "dtype": dtype_name(tensors[spec.path]),
                "shape": list(spec.shape),
                "count": math.prod(spec.shape),
                "tied_to": spec.tied_to,
            }
            for spec in inventory.specs
        ],
        "artifacts": [
            {"file": str(path), "id": descriptor.id} | descriptor.model_dump()
            for path, descriptor in _descriptors(subject).items()
        ],
    }


def show(subject: Subject, chunks: bool, as_json: bool) -> None:
    report = _report(subject)
    if as_json:
        print_json(report)
        return
    rows = []
    for each in report["tensors"]:
        shape = "x".join(map(str, each["shape"])) or "scalar"
        rows.append((each["path"], each["kind"], each["dtype"], shape, each["count"], each["tied_to"]))
    print_table(("PATH", "KIND", "DTYPE", "SHAPE", "VALUES", "TIED TO"), rows)
    say()
    if subject.held:
        say(f"head       {report['head']} (round {report['round']})")
    say(f"tensors    {report['tensor_count']:,}, with {report['scalar_count']:,} values")
    say(f"precision  {report['precision']}")
    say(f"schema     {report['schema_hash']}")
    say(f"layout     {report['layout_hash']}")
    for key, text in report["metadata"].items():
        say(f"metadata   {printable(key, 60)} = {printable(text, 64)}")
    for artifact in report["artifacts"]:
        count = len(artifact["chunks"])
        say(f"file       {artifact['file']} ({artifact['format']}, {size_text(artifact['length'])})")
        say(f"artifact   {artifact['id']} ({artifact['kind']}, {count:,} chunk{'' if count == 1 else 's'})")
        for chunk in artifact["chunks"] if chunks else ():
            say(f"chunk      {chunk['hash']} {chunk['length']}")


def _for_json(change: comparing.Change) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    fields = asdict(change).items()
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in fields}


def _named_like(subject: Subject, other: Subject) -> Tensors:
    """A head names an adapter's tensors as the live model does, and PEFT's files another way."""
    tensors, theirs = subject.loaded.tensors, other.loaded.tensors
    if not subject.held or any(path in theirs for path in tensors):
        return tensors
    saved = {saved_name(path): array for path, array in tensors.items()}
    return Tensors.of(saved) if any(path in theirs for path in saved) else tensors


def compare(first: Subject, second: Subject, as_json: bool) -> None:
    left, right = _named_like(first, second), _named_like(second, first)
    structure = differences(Inventory.of(left).specs, Inventory.of(right).specs, roles=False)
    for path in structure:
        if (path in left) != (path in right):
            structure[path] = f"is only in {(first if path in left else second).name}"
        elif left[path].shape != right[path].shape:
            structure[path] = f"has the shapes {list(left[path].shape)} and {list(right[path].shape)}"
    shared = comparing.comparable(left, right)
    for path in shared:
        if left[path].dtype != right[path].dtype:
            structure[path] = f"has the dtypes {dtype_name(left[path])} and {dtype_name(right[path])}"
    with progress_bar("Comparing", sum(left[path].size for path in shared)) as progress:
        changes = comparing.changes(left, right, progress)
    if as_json:
        print_json(
            {
                "identical": not structure and not changes,
                "compared": len(shared),
                "structure": dict(sorted(structure.items())),
                "changes": [_for_json(change) for change in changes],
            }
        )
        return
    for path, text in sorted(structure.items()):
        say(f"{path} {text}")
    if changes:
        rows = []
        for change in changes:
            sizes = (f"{size:.3g}" for size in (change.largest, change.norm, change.relative))
            rows.append((change.path, f"{change.changed}/{left[change.path].size}", *sizes))
        print_table(("PATH", "CHANGED", "LARGEST", "NORM", "RELATIVE"), rows)
    if not structure and not changes:
        say(f"All {len(shared):,} tensors are identical.")
    elif not shared:
        say("They have no tensor of the same name and shape.")
    else:
        norm = math.hypot(*(change.norm for change in changes))
        values = f"Values differ in {len(changes):,} of {len(shared):,} comparable tensors (norm {norm:.3g})."
        say(f"{values} {len(structure):,} differ in name, shape or dtype." if structure else values)
