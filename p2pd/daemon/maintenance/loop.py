"""When maintenance runs: after each adoption or failed write, and every few seconds."""

from functools import partial

import trio

from p2pd.core.wakeup import Wakeup
from p2pd.daemon.disk_health import RETRY_S, DiskHealth
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.maintenance.disk_space import DiskSpace
from p2pd.daemon.maintenance.pruner import Pruner
from p2pd.daemon.maintenance.repair import Repairer
from p2pd.store.checkpoints import Checkpoints
from p2pd.store.ledger import Ledger

_IDLE_S = 5.0
_REST_S = 0.05


async def maintain(
    driver: Driver,
    ledger: Ledger,
    checkpoints: Checkpoints,
    disk: DiskHealth,
    space: DiskSpace,
    pruner: Pruner,
    repairer: Repairer,
) -> None:
    while not driver.has_genesis.is_set():
        await space.check(0)
        with trio.move_on_after(RETRY_S):
            await driver.has_genesis.wait()
    async with trio.open_nursery() as nursery:
        pruned = Wakeup()
        nursery.start_soon(repairer.check_files)
        nursery.start_soon(_make_checkpoints, driver, checkpoints, disk, pruner, pruned)
        while True:
            try:
                await pruner.prune()
                await repairer.start_repairs(nursery)
            except OSError as error:
                disk.failed(error)
            pruned.set()
            # A checkpoint, or without shared memory a round: a cut, its residual, weights and momentum.
            await space.check(4 * ledger.run.genesis.weights.length)
            await trio.sleep(RETRY_S if disk.trouble else _REST_S)
            await disk.wake_maintenance.wait(0 if disk.trouble else _IDLE_S)


async def _make_checkpoints(
    driver: Driver, checkpoints: Checkpoints, disk: DiskHealth, pruner: Pruner, wakeup: Wakeup
) -> None:
    """A task of its own, or heads would pile up in memory while one is being written."""
    while True:
        await wakeup.wait()
        is_last = bool((view := driver.view()) and view.run_is_over)
        needs = {"is_last": is_last, "frees_room": disk.full, "is_over_budget": pruner.is_over_budget}
        try:
            await trio.to_thread.run_sync(partial(checkpoints.maintain, **needs))
        except OSError as error:
            disk.failed(error)
