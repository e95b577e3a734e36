"""Finishing a run whose held-out loss no longer falls. The founder's node judges, by its own data."""

from dataclasses import dataclass

import structlog
import trio

from p2pd.core.errors import P2pdError
from p2pd.core.home import Home
from p2pd.core.records import Amendment, SignedAmendment
from p2pd.daemon.driver.loop import Driver
from p2pd.rounds.amendment_tree import next_place
from p2pd.store.ledger import Ledger

log = structlog.get_logger()

_POLL_S = 1.0
_UNMEASURED_ROUNDS = 3


def has_stalled(ledger: Ledger, patience: int) -> bool:
    """Whether that many losses have been measured since the lowest, and since the owner last steered."""
    if not patience or (best := ledger.best()) is None:
        return False
    since = best.signed.head.round
    steered = (each.amendment for each in reversed(ledger.amendments()))
    last = next((each for each in steered if each.unit or each.learning_rate or each.rollback), None)
    if last and (signed := ledger.head(last.rollback or last.after)):
        since = max(since, signed.head.round)
    return len(ledger.eval_losses_after(since, patience)) >= patience


@dataclass
class EarlyStop:
    """Owns nothing: the verdict follows from the ledger."""

    _home: Home
    _ledger: Ledger
    _driver: Driver

    def __post_init__(self) -> None:
        self._is_founder = self._home.identity().founder

    async def run(self) -> None:
        await self._driver.has_genesis.wait()
        while self._is_founder:
            await trio.sleep(_POLL_S)
            view = self._driver.view()
            if not (view and view.tip) or view.run_is_over or view.rules.ends_after is not None:
                continue
            if self._home.owner_key_file.exists() and has_stalled(self._ledger, view.rules.patience):
                amendment = Amendment(
                    **next_place(self._ledger.run.manifest, view.rules, view.tip), finish="next_head"
                )
                await self._finish(amendment, view.rules.patience)

    def warnings(self) -> list[str]:
        view = self._driver.view() if self._is_founder else None
        if not (view and view.tip and view.rules.patience) or view.run_is_over:
            return []
        if not self._home.owner_key_file.exists():
            return [
                f"`patience` cannot stop this run without the owner's key at {self._home.owner_key_file}."
            ]
        if view.tip.round > _UNMEASURED_ROUNDS and self._ledger.best() is None:
            return [
                "`patience` cannot stop this run, since this node measures no held-out loss."
                " Give it `data` and `eval_data` in node.toml."
            ]
        return []

    async def _finish(self, amendment: Amendment, patience: int) -> None:
        try:
            signature = self._home.owner_key().sign(amendment.id)
            await self._driver.amend(SignedAmendment(amendment=amendment, signature=signature), None)
        except (P2pdError, OSError) as error:
            log.warning("not stopped early", why=str(error))
        else:
            why = f"{patience} held-out losses brought no new low. `p2pd export --head best` has the lowest."
            log.info("stopping early", why=why)
