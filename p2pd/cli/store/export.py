"""`p2pd export`: taking a trained model out of a home."""

import math
from pathlib import Path
from typing import Annotated, Literal

import typer

from p2pd.cli.common import ForceOption, HomeOption, RunOption, say, warn
from p2pd.cli.progress import Bar, progress_bars, watching_folder
from p2pd.core.errors import UsageError
from p2pd.core.home import Home
from p2pd.core.manifest import Manifest
from p2pd.core.text import short
from p2pd.store.store import HeadFiles, Store


def export(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write.")],
    head: Annotated[
        str, typer.Option(metavar="ROUND|ID|best", help="Which head; `best` has the lowest held-out loss.")
    ] = "tip",
    run: RunOption = None,
    format: Annotated[
        str, typer.Option(metavar="F", help="safetensors, bin, bpk, mpk or json; the last three may add .gz.")
    ] = "safetensors",
    precision: Annotated[Literal["full", "half"], typer.Option(help="Half is float16.")] = "full",
    merged: Annotated[bool, typer.Option("--merged", help="Add the adapter into a dense model.")] = False,
    with_base: Annotated[
        bool, typer.Option("--with-base", help="Put an adapter's base in OUT/base.")
    ] = False,
    force: ForceOption = False,
    home: HomeOption = None,
) -> None:
    """Write a head as PEFT or transformers loads it. The daemon may be up or down."""
    from p2pd.learner.libraries import tame_libraries

    tame_libraries()
    from p2pd.learner.export import BASE_FOLDER, Export, output_folder, require_free
    from p2pd.learner.model_card import ModelCard, card_name
    from p2pd.tensors.recognise import format_named

    kind = format_named(format)
    require_free(out, force)
    with Store(Home.locate(home).at_run(run)) as store, progress_bars() as show:
        show({"checking": Bar(None, "the head and its base")})
        files = store.head_files(head)
        manifest = store.ledger.run.manifest
        entry = store.ledger.at_round(files.signed.head.round)
        listed = store.runs.listed().run(manifest.number)
    if head == "tip" and listed and listed.last and listed.last.id != files.signed.head.id:
        warn(f"The {listed.label} ended at round {listed.last.round}, in another head than this node's last.")
    eval_loss = entry.eval_loss if entry and entry.signed.head == files.signed.head else None
    # A run of protocol 1 keeps the names that release 0.1.0 exported it under.
    job, adapter = Export(files, kind, precision, stock_names=manifest.version > 1), files.genesis.adapter
    if adapter and (merged or with_base) and "config.json" not in files.base:
        raise UsageError(
            "no_base",
            "This run was founded by an attached script, so its nodes do not hold the base.",
            "Export the adapter alone, and load it onto your own copy of the base.",
        )
    expected_bytes = _expected_bytes(files, precision, merged, with_base)
    with progress_bars() as show, output_folder(out) as folder, watching_folder(folder, expected_bytes, show):
        if adapter is None:
            job.whole(folder)
        elif merged:
            from p2pd.learner.merged import export_merged

            if quantized := adapter.quantizations:
                warn(f"Merging dequantises the {' and '.join(quantized)} base into a larger, dense model.")
            export_merged(job, folder)
        else:
            job.adapter(folder)
        if adapter and with_base:
            job.base(folder)
        stops = _write_chat_settings(files, manifest, [folder, folder / BASE_FOLDER])
        card = ModelCard(files, manifest, merged, with_base, eval_loss, stops)
        card.write(folder / card_name(out))
    what = "a PEFT adapter" if adapter and not merged else "a whole model"
    if adapter and with_base:
        what += f", with its base in {out / BASE_FOLDER}"
    of_run = f" of {listed.label}" if listed and (manifest.sequel or run) else ""
    written = f"round {files.signed.head.round} (head {short(files.signed.head.id)}){of_run}"
    say(f"Wrote {written} to {out}, as {what}.")
    if card.caveat:
        say(card.caveat)


def _expected_bytes(files: HeadFiles, precision: str, merged: bool, with_base: bool) -> int:
    genesis = files.genesis
    adapter_alone = genesis.adapter and not merged
    written = genesis.exchanged if adapter_alone else [spec for spec in genesis.tensors if not spec.tied_to]
    value_bytes = 2 if precision == "half" else 4
    values = sum(math.prod(spec.shape) for spec in written)
    return max(1, values * value_bytes + (genesis.base.length if genesis.adapter and with_base else 0))


def _write_chat_settings(files: HeadFiles, manifest: Manifest, folders: list[Path]) -> tuple[str, ...]:
    """Those of training that the base's files lack. Returns what the model stops at."""
    if "tokenizer.json" not in files.base:
        return ()
    from p2pd.data.tokenizer import save_missing_template
    from p2pd.learner.stop_tokens import StopTokens

    stops = StopTokens.of(files.base, manifest.settings.train)
    for folder in filter(Path.is_dir, folders):
        stops.write(folder)
        save_missing_template(files.base, folder)
    for phrase in stops.phrases:
        warn(f"An answer ends with `{phrase}`, which is several tokens: stop at that text yourself.")
    return (*stops.ids, *stops.phrases)
