"""Nodes reading one dataset on a virtual clock, and hearing of each other once a round."""

from p2pd.core.records import Claim
from p2pd.data.sharing import ShareReader


def distinct_share(spool, speeds, rounds, seed=0, starts=None):
    """The share of distinct blocks among the first epoch's worth, when an epoch takes about `rounds`."""
    total = spool.state.blocks
    readers = {f"{seed}/{node}": ShareReader(spool, "run", f"{seed}/{node}") for node in range(len(speeds))}
    streams = [iter(reader) for reader in readers.values()]
    starts, seen, credit = starts or [0] * len(speeds), [], [0.0] * len(speeds)
    ticks_a_round = max(1, round(total / rounds / sum(speeds)))
    for tick in range(1, 100 * total):
        present = [tick > start * ticks_a_round for start in starts]
        for node, stream in enumerate(streams):
            credit[node] += speeds[node] * present[node]
            while credit[node] >= 1:
                credit[node] -= 1
                seen.append(next(stream)[0].value)
        if len(seen) >= total:
            break
        if tick % ticks_a_round == 0:
            nodes = zip(readers.items(), speeds, present, strict=True)
            claims = {
                name: Claim(coverage=r.coverage, work=speed) for (name, r), speed, here in nodes if here
            }
            for reader in readers.values():
                reader.hear(claims)
    return len(set(seen[:total])) / total
