"""A learner that counts work instead of training. Like a real one, it reads its orders between steps."""

from p2pd.core.extras import Extras
from p2pd.rounds.events import LearnerTimed
from tests.simulation import records


class Learner:
    def __init__(self, host, attach):
        self.hung = False
        self._host = host
        self._attach = attach
        self._orders = None
        self._tip = None
        self._served = None
        self._sequence = 0
        self._trained_s = 0.0
        self._since = None
        self._waking = False

    def direct(self, orders):
        self._orders = orders
        if self._served is None:
            self._served = orders.cuts
            self._host.post(LearnerTimed(self._host.step_s, 0.0, self._host.speed), 2 * self._host.step_s)
        self._wake()

    def _wake(self):
        if not self._waking:
            self._waking = True
            self._host.runtime.after(self._host.world.random.uniform(0.1, 1) * self._host.step_s, self._step)

    def _step(self):
        host, orders, now = self._host, self._orders, self._host.world.now
        self._waking = False
        if host.learner is not self or self.hung:
            return
        if host.disk.full:
            self._wake()
            return
        self._train_until(now)
        self._since = None if orders.paused else now
        if self._tip is None or self._tip.epoch != orders.tip.epoch:
            self._trained_s = 0.0
        if orders.cuts > self._served and self._trained_s:
            host.runtime.spawn(host.publish, self._cut(), self._served)
        if self._tip is None or self._tip.id != orders.tip.id:
            self._tip, self._served = orders.tip, orders.cuts
        if orders.finished:
            host.detach()
        elif orders.cuts > self._served and not orders.paused:
            self._wake()

    def last_cut(self):
        self.hung = True
        self._train_until(self._host.world.now)
        return self._cut() if self._tip and self._trained_s else None

    def _train_until(self, now):
        if self._since is not None:
            self._trained_s += now - self._since

    def _cut(self):
        host = self._host
        work = host.batch * max(1, round(self._trained_s * host.speed / host.batch))
        view, measured = host.view, {}
        if view.rules.protocol.measures:
            extras = Extras(timing=view.timing, bandwidth=view.bandwidth).text()
            measured = {"clock_s": view.clock_s, "extras": extras, "pass_work": host.pass_work}
        signed = records.candidate(
            host.credential,
            self._tip,
            work=work * host.work_times,
            norm=work**0.5 * host.norm_times,
            sequence=self._sequence,
            attach=self._attach,
            length=host.world.delta_bytes,
            last=view.paused or None,
            **measured,
        )
        self._served, self._sequence, self._trained_s = self._orders.cuts, self._sequence + 1, 0.0
        return signed
