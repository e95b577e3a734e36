"""What the scenario tests share."""

from itertools import pairwise

from p2pd.rounds.ranking import Ranking
from tests.simulation.world import World


def steady(size, **settings):
    world = World(size, **settings).start()
    world.until_round(3)
    return world


def chain(host):
    return host.world.referee.chain(host.tip)


def merged(host):
    return {each.candidate.id for signed in chain(host) for each in signed.candidates}


def authors(signed):
    return {part.author for part in signed.head.contributions}


def next_proposer(world):
    return world.by_id[Ranking(world.hosts[0].ledger.signed_tip).first(1)[0]]


def round_times_s(host, first, last):
    """How long each of these rounds took."""
    at = {head.round: time for time, head in reversed(host.adoptions)}
    return [after - before for before, after in pairwise(at[n] for n in range(first - 1, last + 1))]
