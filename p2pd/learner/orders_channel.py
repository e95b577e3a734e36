"""A learner's talk with its daemon, as all ranks share it."""

from p2pd.control.learner_messages import Orders
from p2pd.core.canonical import Record
from p2pd.core.errors import DaemonDownError, P2pdError
from p2pd.learner.background_job import BackgroundJob
from p2pd.learner.link import DaemonLink
from p2pd.learner.reconnect import reconnect

News = Orders | P2pdError | None


class OrdersChannel:
    """Owns the latest orders, and whether the daemon is lost."""

    def __init__(self, link: DaemonLink, orders: Orders, job: BackgroundJob, patience_s: float) -> None:
        self.orders = orders
        self.reconnections = 0
        self._link, self._ranks = link, link.ranks
        self._job, self._patience_s = job, patience_s
        self._lost_daemon: P2pdError | None = None

    def listen(self, timeout_s: float) -> News:
        """What rank 0 has heard. An error is returned, so that all ranks can raise it together."""
        if not self._ranks.leads:
            return None
        try:
            return self._lost_daemon or self._link.latest_orders(timeout_s)
        except P2pdError as error:
            return error

    def take_up(self, own_news: News) -> bool:
        """Have all ranks hear what rank 0 has. Returns whether there are new orders. Collective."""
        news = self._ranks.decide(lambda: own_news)
        if isinstance(news, DaemonDownError):
            self._lost_daemon = news
            self._job.finish()
            news = reconnect(self._link, news, self._patience_s)
            self._lost_daemon = None
            self.reconnections += 1
        elif isinstance(news, P2pdError):
            raise news
        self.orders = news or self.orders
        return news is not None

    def report(self, report: Record) -> None:
        """If the daemon is gone, `listen` says so."""
        if self._ranks.leads and not self._lost_daemon:
            try:
                self._link.report(report)
            except DaemonDownError as error:
                self._lost_daemon = error

    def is_heard(self) -> bool:
        """Whether the reports so far have reached a daemon. Collective."""
        return self._ranks.all(self._lost_daemon is None)
