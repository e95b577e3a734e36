"""Finding the base of a queued run among those of the earlier ones."""

from contextlib import suppress
from pathlib import Path

from p2pd.core.errors import P2pdError
from p2pd.core.home import Home
from p2pd.core.manifest import RunSettings
from p2pd.core.queued_runs import ModelSources
from p2pd.store.store import HeadFiles, Store


def held_base(home: Home, settings: RunSettings, sources: ModelSources) -> HeadFiles | None:
    """The hub may be down or have a new revision by now, and the download may have left its cache.

    Local files are read anew, since the owner may have changed them on purpose.
    """
    source = sources.model_source
    if not (source and settings.adapter) or Path(source).is_absolute():
        return None
    if sources != ModelSources(model_source=source):
        return None
    with Store(home) as store:
        runs, own, node = store.runs.listed(), store.runs.own(), home.settings()
    for run in reversed(runs.runs):
        old = run.manifest.settings
        if run.last and old.adapter and (old.model, own.sources(run, node)) == (settings.model, sources):
            with suppress(P2pdError), Store(home.at_run(str(run.number))) as earlier:  # it may be removed
                files = earlier.head_files()
                if files.genesis.base.id == source and "config.json" in files.base:
                    return files
    return None
