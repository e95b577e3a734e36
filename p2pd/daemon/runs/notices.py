"""Passing the owner's list of runs, and the members' news, from neighbour to neighbour."""

import time
from contextlib import suppress

import structlog
import trio

from p2pd.core.errors import UsageError
from p2pd.core.extras import MAX_NAME_CHARS
from p2pd.core.home import Home
from p2pd.core.queued_runs import MAX_CAUSE_CHARS, MAX_NEWS, MemberNews, SignedMemberNews, SignedRunList
from p2pd.daemon.runs.envelopes import RunEnvelope, RunNetwork
from p2pd.daemon.signer import Signer
from p2pd.store.store import Store

log = structlog.get_logger()


class RunNotices:
    """Owns what has been heard and is not committed yet, and what the neighbours have been told."""

    def __init__(self, home: Home, store: Store, network: RunNetwork, signer: Signer) -> None:
        self._home, self._identity = home, home.identity()
        self._ledger, self._runs = store.ledger, store.runs
        self._network = network
        self._signer = signer
        self.signed = store.runs.signed()  # the committed list
        self.news = {each.peer_id: each for each in store.runs.news()}
        self._heard: SignedRunList | None = None
        self._joins_late = False
        self._untold: set[str] = set()  # whose news has changed

    def greet(self, peer_id: str) -> None:
        if self.signed:
            self._send([peer_id], self.signed, tuple(self.news.values()))

    def hear(self, envelope: RunEnvelope) -> None:
        """Raises `Refusal` for a forgery."""
        best = self._heard or self.signed
        if envelope.runs and (best is None or envelope.runs.runs.rank > best.runs.rank):
            envelope.runs.verify(self._identity.run, self._identity.owner)
            self._heard = envelope.runs
            if best is None:
                self._joins_late = envelope.runs.runs.current > 1 and self._ledger.genesis() is None
        for signed in envelope.news or ():
            known = self.news.get(signed.peer_id)
            if known is None or signed.news.sequence > known.news.sequence:
                signed.verify(self._identity.run, self._identity.owner)
                self._keep(signed)

    def say(self, run: str, *, waits: bool, problem: str | None) -> None:
        """Does nothing unless that is news."""
        last, name = self.news.get(self._signer.peer_id), self._signer.name()
        news = MemberNews(
            run=run,
            sequence=last.news.sequence if last else 0,
            name=name and name[:MAX_NAME_CHARS],
            waits=waits or None,
            problem=problem and problem[:MAX_CAUSE_CHARS],
        )
        if (last and last.news == news) or not (last or waits or problem):
            return
        # The clock lifts it past what a home that was restored from a backup has forgotten.
        self._keep(self._signer.news(news.replace(sequence=max(news.sequence + 1, int(time.time())))))

    async def circulate(self) -> None:
        """Commit what is new, and tell the neighbours. A command may have changed the list too."""
        neighbours = [each.peer_id for each in self._network.neighbours()]
        if self._untold:
            untold, self._untold = self._untold, set()
            self._send(neighbours, None, tuple(self.news[each] for each in untold if each in self.news))
            with suppress(OSError):  # a full disk may be the very news
                await trio.to_thread.run_sync(self._runs.set_news, tuple(self.news.values()))
        if heard := self._heard:
            await trio.to_thread.run_sync(self._commit, heard)
            self._heard = None if self._heard is heard else self._heard
        if self.signed and self._identity.founder and not self._lists_revocations(self.signed):
            await trio.to_thread.run_sync(self._list_revocations)
        if (signed := self._runs.signed()) and signed is not self.signed and signed != self.signed:
            self.signed = signed
            self._network.set_revoked(self._ledger.revocations())
            self._send([each.peer_id for each in self._network.neighbours()], signed, ())
            log.info("runs listed", current=signed.runs.current, queued=len(signed.runs.queued))

    def _commit(self, heard: SignedRunList) -> None:
        with self._runs.changing() as change:
            known = self._runs.signed()
            if known is None or heard.runs.rank > known.runs.rank:
                change.take_list(heard)
            if known is None and self._joins_late:  # then that is the run which its operator joined
                change.set_own(self._runs.own().replace(accepted=heard.runs.current_run.manifest.id))

    def _lists_revocations(self, signed: SignedRunList) -> bool:
        """Nodes that have stayed in an earlier run hear of them in no other way."""
        return signed.runs.revoked.revocations == self._network.revoked

    def _list_revocations(self) -> None:
        with suppress(UsageError), self._runs.changing() as change:  # the owner's key may be kept elsewhere
            runs = self._runs.listed()
            if runs.revoked.revocations != self._ledger.revocations():
                change.sign_list(runs, self._home.owner_key())

    def _keep(self, signed: SignedMemberNews) -> None:
        if self._network.revoked.cover(signed.credential):
            return
        self.news.pop(signed.peer_id, None)
        self.news[signed.peer_id] = signed
        self._untold.add(signed.peer_id)
        if len(self.news) > MAX_NEWS:
            del self.news[next(iter(self.news))]

    def _send(self, peers: list[str], runs: SignedRunList | None, news: tuple[SignedMemberNews, ...]) -> None:
        envelope = RunEnvelope(run=self._network.run_number, runs=runs, news=news or None)
        for peer_id in peers:
            self._network.send_envelope(peer_id, envelope)
