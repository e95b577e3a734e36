"""`p2pd adapters`: the adapter record that the ledger tracks for each head."""

from typing import Annotated, Any

import typer

from p2pd.cli.common import HomeOption, JsonOption, RunOption, print_json, print_table, say
from p2pd.core.errors import UsageError
from p2pd.core.home import Home
from p2pd.core.text import short, size_text
from p2pd.store.store import Store


def adapters(
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the last N rounds.")] = None,
    run: RunOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the adapter of each head: its base, layers, size and authors."""
    with Store(Home.locate(home).at_run(run)) as store:
        store.find_head()  # says so if there is none yet
        signed = store.ledger.genesis()
        assert signed is not None
        base, adapter = signed.genesis.base, signed.genesis.adapter
        if adapter is None:
            message = "This run trains every weight, and has no adapter."
            raise UsageError("no_adapter", message, "`p2pd heads` lists its heads.")
        held = store.held_heads()
        records: list[dict[str, Any]] = [
            {
                "round": head.round,
                "head": head.id,
                "artifact": head.weights.id,
                "held": held(entry.signed),
                "only_adapters": adapter.only_adapters,
                "base_id": base.id,
                "base_fingerprint": base.fingerprint,
                "layers": dict(sorted(adapter.layers.items())),
                "dtype": "float32",
                "size_bytes": head.weights.length,
                "model_size_bytes": base.length + head.weights.length,
                "authors": sorted({part.author for part in head.contributions}),
            }
            for entry, head in ((each, each.signed.head) for each in store.ledger.chain(limit))
        ]
    if as_json:
        print_json(records)
        return
    say(f"Base:   {base.id or '-'} (fingerprint {short(base.fingerprint)}, {size_text(base.length)})")
    say(f"Layers: {', '.join(f'{count} {kind}' for kind, count in sorted(adapter.layers.items()))}")
    if not adapter.only_adapters:
        say("The run exchanges other tensors besides A and B, so each head holds all of those too.")
    say()
    print_table(("ROUND", "ARTIFACT", "DTYPE", "SIZE", "OF MODEL", "STORED", "AUTHORS"), map(_row, records))


def _row(record: dict[str, Any]) -> tuple[object, ...]:
    return (
        record["round"],
        short(record["artifact"]),
        record["dtype"],
        size_text(record["size_bytes"]),
        f"{record['size_bytes'] / record['model_size_bytes']:.2%}",
        "yes" if record["held"] else "no",
        ",".join(sorted(map(short, record["authors"]))) or None,
    )
