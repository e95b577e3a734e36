"""What `p2pd doctor` checks for the built-in learner: that its devices work, and that the run fits them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from p2pd.cli.doctor.local_checks import Check
from p2pd.control.client import Client
from p2pd.control.messages import GetStatus, StatusReport
from p2pd.core.config import NodeSettings
from p2pd.core.errors import P2pdError
from p2pd.core.home import Home
from p2pd.core.text import size_text
from p2pd.core.training_packages import require_training_packages
from p2pd.learner.libraries import tame_libraries
from p2pd.store.store import Store

if TYPE_CHECKING:
    from p2pd.learner.gpus.choice import Choice

_DAEMON_TIMEOUT_S = 15


def examine(home: Home, settings: NodeSettings, store: Store) -> Iterator[Check]:
    if settings.script:
        yield Check("devices", "ok", "They are the script's choice.")
        return
    if not settings.data:
        yield Check("devices", "ok", "None is needed without a learner.")
        return
    tame_libraries()
    try:
        require_training_packages()
        from p2pd.learner.gpus.choice import working_devices

        choice = working_devices(settings.devices)
    except P2pdError as error:
        yield Check.of("devices", error)
    except (ImportError, OSError) as error:
        yield Check("devices", "fail", f"PyTorch does not load: {error}.", "Install p2pd again.", "no_torch")
    else:
        yield from _devices(settings, choice)
        yield from _memory(home, settings, store, choice)


def _devices(settings: NodeSettings, choice: "Choice") -> Iterator[Check]:
    for card in choice.cards:
        memory = f"{size_text(card.free_bytes)} of {size_text(card.total_bytes)} is free"
        yield Check("devices", "ok", f"cuda:{card.index} ({card.name}) ran a kernel, and {memory}.")
    if choice.cards:
        return
    if settings.devices:
        yield Check("devices", "ok", f"The learner uses {', '.join(choice.names)}.")
    else:
        remedy = 'If this machine should have one, look for it with `lspci`. Else set devices = ["cpu"].'
        yield Check("devices", "warn", "PyTorch sees no GPU, so the learner uses the CPU.", remedy, "no_gpu")


def _memory(home: Home, settings: NodeSettings, store: Store, choice: "Choice") -> Iterator[Check]:
    from p2pd.learner.builtin import prediction

    if (signed := store.ledger.genesis()) is None and not settings.model_source:
        from p2pd.cli.doctor.peer_genesis import ask_for_genesis  # imports libp2p

        signed = ask_for_genesis(home, settings, store)
    manifest = store.ledger.manifest()  # a peer that was asked has brought it
    if manifest and manifest.settings.model is None:
        return
    if manifest and signed:
        size = prediction.size_of_genesis(signed.genesis)
    elif manifest and settings.model_source:
        try:
            size = prediction.size_of_source(settings.model_source, manifest.settings)
        except P2pdError as error:
            yield Check.of("memory", error, "warn")
            return
    else:
        message = "Not predicted: no peer has told this node the model's size yet."
        yield Check("memory", "ok", message)
        return
    try:
        fit = prediction.predict(manifest.settings, settings, size, choice, _held_by_the_learner(home))
    except P2pdError as error:
        yield Check.of("memory", error)
        return
    if fit.fits:
        yield Check("memory", "ok", f"The run should fit: it needs {fit.prediction}.")
    else:
        message = f"The run will probably not fit: it needs {fit.prediction}."
        yield Check("memory", "warn" if fit.can_step_down else "fail", message, fit.remedy, "out_of_memory")


def _held_by_the_learner(home: Home) -> list[int]:
    try:
        with Client(home) as client:
            status = client.call(GetStatus(), StatusReport, _DAEMON_TIMEOUT_S)
    except P2pdError:
        return []  # the daemon has a check of its own
    return [each.peak_bytes or 0 for each in status.learner.devices]
