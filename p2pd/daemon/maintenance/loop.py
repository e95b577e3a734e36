"""When maintenance runs: after each adoption or failed write, and every few seconds."""

import trio

from p2pd.daemon.disk_health import RETRY_S, DiskHealth
from p2pd.daemon.maintenance.disk_space import DiskSpace
from p2pd.daemon.maintenance.pruner import Pruner
from p2pd.daemon.maintenance.repair import Repairer
from p2pd.store.ledger import Ledger

_IDLE_S = 5.0
_REST_S = 0.05


async def maintain(
    has_genesis: trio.Event,
    ledger: Ledger,
    disk: DiskHealth,
    space: DiskSpace,
    pruner: Pruner,
    repairer: Repairer,
) -> None:
    while not has_genesis.is_set():
        await space.check(0)
        with trio.move_on_after(RETRY_S):
            await has_genesis.wait()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(repairer.check_files)
        while True:
            try:
                await pruner.prune()
                await repairer.start_repairs(nursery)
            except OSError as error:
                disk.failed(error)
            # A round writes a cut, its residual, the next weights and the next momentum.
            await space.check(4 * ledger.run.genesis.weights.length)
            await trio.sleep(RETRY_S if disk.trouble else _REST_S)
            await disk.wake_maintenance.wait(0 if disk.trouble else _IDLE_S)
