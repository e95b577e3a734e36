"""The round machine's jobs on a simulated disk and network. Each is a generator that yields its waits."""

from p2pd.core.errors import Refusal
from p2pd.rounds.actions import DownloadJob, FetchJob, JobResult, MergeJob, RecomputeJob
from tests.simulation import records


def do(host, job):
    machine = host.machine
    match job:
        case FetchJob():
            outcome = yield from _candidates(host, [job.signed], job.patience_s)
            machine.fetched(host.clock(), job.signed.candidate.id, outcome)
        case MergeJob():
            host.minting += 1
            result = yield from _merge(host, job.parent, job.contributions, job.candidates)
            host.minting -= 1
            if result is not JobResult.UNAVAILABLE:
                host.disk.store(result)
            machine.merged(host.clock(), result)
        case RecomputeJob():
            outcome = yield from _recompute(host, job)
            machine.followed(host.clock(), job.signed.head.id, outcome)
        case DownloadJob():
            outcome = yield from pull(host, job.signed.head.artifacts, job.patience_s)
            machine.followed(host.clock(), job.signed.head.id, outcome)


def pull(host, refs, patience_s):
    """Get artifacts from neighbours that hold them, giving up after `patience_s` without progress."""
    world, disk = host.world, host.disk
    deadline, pause_s = world.now + patience_s, world.network.delay_s
    while missing := [ref.id for ref in refs if ref.id not in disk.artifacts]:
        if disk.full or world.now > deadline:
            return JobResult.UNAVAILABLE
        donors = world.network.donors(host)
        offers = {id_: next((d for d in donors if id_ in d.disk.artifacts), None) for id_ in missing}
        offers = {id_: donor for id_, donor in offers.items() if donor}
        if not offers:
            yield pause_s
            pause_s = min(1.0, 2 * pause_s)
            continue
        slowest_s = max(host.transfer_s, *(donor.transfer_s for donor in offers.values()))
        yield world.network.latency_s() + slowest_s
        donors = world.network.donors(host)
        for id_, donor in offers.items():
            if donor in donors and id_ in donor.disk.artifacts and not disk.full:
                disk.artifacts.add(id_)
                deadline = world.now + patience_s
    return JobResult.OK


def _candidates(host, candidates, patience_s):
    outcome = yield from pull(host, [each.candidate.delta for each in candidates], patience_s)
    if outcome is JobResult.OK:
        if any(each.candidate.id in host.world.poisoned for each in candidates):
            return Refusal("not_finite", "It holds a NaN.")
        host.disk.candidates.update((each.candidate.id, each) for each in candidates)
    return outcome


def _merge(host, parent, contributions, candidates):
    yield host.merge_s
    host.machine.merge_took(host.merge_s)
    inputs = (*parent.artifacts, *(each.candidate.delta for each in candidates))
    if host.disk.full or not host.disk.holds(inputs):
        return JobResult.UNAVAILABLE
    return host.merge(parent, contributions)


def _recompute(host, job):
    signed = job.signed
    if not host.disk.holds(job.parent.artifacts):
        return JobResult.UNAVAILABLE
    if (outcome := (yield from _candidates(host, signed.candidates, job.patience_s))) is not JobResult.OK:
        return outcome
    result = yield from _merge(host, job.parent, signed.head.contributions, signed.candidates)
    if result is JobResult.UNAVAILABLE:
        return result
    if result != signed.head.artifacts:
        return Refusal("wrong_merge", "Its candidates merge to other bytes.")
    host.disk.store(result)
    return JobResult.OK


def wrong_merge(parent, contributions):
    """What a machine with a faulty CPU computes."""
    return tuple(records.artifact("wrong", ref.id) for ref in records.merge(parent, contributions))
