"""Ways for a proposer to fail. Set one as a host's `announce_head`."""

from p2pd.rounds.messages import Records
from p2pd.rounds.weighing import weigh
from tests.simulation import records


def dies_before_announcing(host, _signed):
    host.crash()


def dies_after_announcing(host, signed):
    host.world.network.gossip(host, Records(heads=(signed,)))
    host.crash()


def freezes_after_announcing(host, signed):
    host.world.network.gossip(host, Records(heads=(signed,)))
    host.freeze()


def announces_two_heads(host, signed):
    """Half of its neighbours hear first of a rival that leaves one contribution out."""
    network, context = host.world.network, host.machine._follower.tree.context(signed.head.parent)
    dropped = signed.head.contributions[0].candidates
    rest = [each.candidate for each in signed.candidates if each.candidate.id not in dropped]
    weighing = weigh(context, rest, host.machine._validator.rules_of(signed.head))
    neighbours = network.neighbours(host)
    network.gossip(host, Records(heads=(signed,)), neighbours[::2])
    if weighing.contributions:
        said = {"amendments": signed.head.amendments, "last_amendment": signed.head.last_amendment}
        rival = records.child(host.credential, context.parent, weighing, signed.candidates, **said)
        network.gossip(host, Records(heads=(rival,)), neighbours[1::2])


def announces_wrong_bytes(host, signed):
    weights, momentum = records.wrong_merge(signed.head, ())
    _announce(host, signed, weights=weights, momentum=momentum)


def announces_inflated_work(host, signed):
    _announce(host, signed, work=signed.head.work + 10**9)


def _announce(host, signed, **changes):
    host.world.network.gossip(host, Records(heads=(signed.replace(head=signed.head.replace(**changes)),)))


FAULTS = (
    dies_before_announcing,
    dies_after_announcing,
    freezes_after_announcing,
    announces_two_heads,
    announces_wrong_bytes,
    announces_inflated_work,
)
