"""Ways to fail in a striped round. Set one as a host's `on_stripe_message`."""

from p2pd.core.holds import Hold
from p2pd.rounds.stripe_messages import Report, SlicingAnswer, StripeMessage
from tests.simulation import records, slices


def dies_on_a_task(host, _sender, message):
    if message.task:
        host.on_stripe_message = None
        host.crash()
    return bool(message.task)


def freezes_on_a_task(host, _sender, message):
    if message.task:
        host.on_stripe_message = None
        host.freeze()
    return bool(message.task)


def works_for_ever(host, sender, message):
    if message.task:
        host.world.network.send(host, sender, StripeMessage(report=Report.on(message.task, "working")))
    return bool(message.task)


def says_that_it_lacks_all(host, sender, message):
    if message.task and message.task.plan:
        report = Report.on(message.task, "done", lacks=tuple(message.task.plan.authors))
        host.world.network.send(host, sender, StripeMessage(report=report))
    return bool(message.task)


def dies_with_some_slices_sent(host, _sender, message):
    def about_to_die(*_):
        return False

    def die():
        if host.on_stripe_message is about_to_die:  # else it has been mended meanwhile
            host.on_stripe_message = None
            host.crash()

    if message.want:
        host.on_stripe_message, world = about_to_die, host.world
        world.after(host.transfer_s + world.random.uniform(2, 5) * world.network.delay_s, die)
    return False


def slices_differently_for_some(host, sender, message):
    signed = message.want and sender.index % 2 and host.ledger.candidate(message.want.candidate)
    if not signed or host.disk.full or not host.artifacts.has(signed.candidate.delta.id):
        return False
    slicer, hold = slices.Slicer(host), Hold(host.artifacts.holds)  # for good
    other = slices.forged(slicer.cut(signed.candidate, message.want.count, hold))
    refs = [slicer.slice_ref(other, stripe) for stripe in range(other.count)]
    hold.add(*refs)
    host.artifacts.add(*refs)
    answer = SlicingAnswer(want=message.want, slicing=records.signer(host.credential).slicing(other))
    host.world.network.send(host, sender, StripeMessage(answer=answer))
    return True


FAULTS = (
    dies_on_a_task,
    freezes_on_a_task,
    works_for_ever,
    says_that_it_lacks_all,
    dies_with_some_slices_sent,
)
