"""What `p2pd data` reports: all that a dataset holds and, with a tokenizer, what training makes of it."""

from typing import TYPE_CHECKING, Any

from blake3 import blake3

from p2pd.core.canonical import pack
from p2pd.data.dataset import Dataset
from p2pd.data.examples import Example

if TYPE_CHECKING:
    from p2pd.data.token_survey import TokenSurvey


def survey(dataset: Dataset, samples: int, tokens: "TokenSurvey | None" = None) -> dict[str, Any]:
    hasher, characters, first = blake3(), 0, list[Example]()
    for example in dataset:
        is_shown = len(first) < samples
        if tokens and not tokens.add(example, show=is_shown):
            is_shown = False
        if example.kind in ("passage", "ending"):
            example = Example("text", example.value.strip("\n"))
        hasher.update(pack(example.identity))
        characters += example.characters
        if is_shown:
            first.append(example)
    found = dataset.summary
    report = {
        "format": "+".join(found.formats),
        "encodings": list(found.encodings),
        "fields": found.fields,
        "unused_fields": found.unused(),
        "files": [str(file) for file in dataset.files],
        "ignored_files": [str(file) for file in dataset.ignored],
        "size_bytes": dataset.size_bytes,
        "examples": found.examples,
        "pairs": found.pairs,
        "characters": characters,
        "empty": found.empty,
        "labelled_false": found.labelled_false,
        "skipped": found.skipped,
        "problems": found.problems,
        "samples": [example.record for example in first],
        "digest": hasher.hexdigest(),
    }
    return report | tokens.report(dataset) if tokens else report
