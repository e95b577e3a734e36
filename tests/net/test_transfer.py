"""Fetching artifacts: from several donors, through a hub, and when donors or the disk fail."""

import errno
import math
import threading

import pytest
import trio

from p2pd.net import frames
from p2pd.net.frames import Coming
from p2pd.net.transfer import download, fetcher
from p2pd.store.artifacts import Download
from tests.net.support import PATIENCE_S, describe, noise, until

pytestmark = pytest.mark.slow

MIB = 1 << 20
SLOW = 32_000  # the lowest cap: a 1 MiB chunk takes half a minute


async def fetch(node, descriptor, **options):
    return await node.network.fetch(descriptor.ref, **{"patience_s": PATIENCE_S} | options)


def arrived(node, descriptor):
    """The chunks of a download in progress, or None before its descriptor has come."""
    state = node.network._fetcher.downloads.get(descriptor.id)
    return state and state.arrived


async def donors_and_taker(run, data, *donor_settings, chunk_bytes=MIB):
    donors = [await run.member().start(**settings) for settings in donor_settings]
    descriptors = [donor.hold(data, chunk_bytes) for donor in donors]
    taker = await run.node().start(*donors)
    await taker.linked(*donors)
    return donors, taker, descriptors[0]


@pytest.mark.parametrize(
    ("size_bytes", "chunk_bytes"), [(0, MIB), (1, MIB), (20_000, 64), (9 * MIB + 5, 4 * MIB), (40 * MIB, MIB)]
)
async def test_an_artifact_arrives_whole(run, size_bytes, chunk_bytes):
    a, b = await run.pair()
    data = noise(size_bytes)
    descriptor = a.hold(data, chunk_bytes)
    assert await fetch(b, descriptor)
    assert b.read(descriptor) == data
    assert b.store.artifacts.intact(descriptor.id)


async def test_a_held_artifact_needs_no_peer_and_an_unknown_one_runs_out_of_patience(run):
    a, b = await run.pair()
    assert await fetch(a, a.hold(b"mine"), patience_s=0)
    assert not await fetch(b, describe(b"nobody's", MIB), patience_s=0.1)


async def test_a_wrong_length_is_never_fetched_and_does_not_spoil_the_right_one(run):
    a, b = await run.pair()
    descriptor = a.hold(noise(1000))
    assert not await b.network.fetch(descriptor.ref.replace(length=999), patience_s=0.3)
    assert await fetch(b, descriptor)
    assert not b.refusals


async def test_concurrent_calls_share_one_download_that_outlives_a_cancelled_caller(run, nursery):
    a, b = await run.pair()
    descriptor = describe(noise(4 * MIB), MIB)
    results = []

    async def call():
        results.append(await fetch(b, descriptor))

    for _ in range(3):
        nursery.start_soon(call)
    with trio.move_on_after(0.05):
        await call()
    a.hold(noise(4 * MIB))
    await until(lambda: len(results) == 3)
    assert all(results)
    assert b.received_from(a) < 4.2 * MIB


async def test_a_donor_that_connects_later_is_used(run, nursery):
    a, b = run.member(), await run.node().start()
    descriptor = a.hold(noise(MIB))
    nursery.start_soon(a.start, b)
    assert await fetch(b, descriptor)


async def test_a_hub_serves_chunks_on_before_it_has_them_all(run, nursery):
    hub = await run.member().start(relay=False)
    author = await run.node().start(hub, listen=(), upload_limit=SLOW)
    taker = await run.node().start(hub, listen=())
    await hub.linked(author, taker)
    descriptor = author.hold(noise(8 * MIB), 8192)  # minutes at the author's rate
    nursery.start_soon(fetch, taker, descriptor)
    nursery.start_soon(fetch, hub, descriptor)
    await until(lambda: len(arrived(taker, descriptor) or ()) >= 3)
    assert not hub.store.artifacts.has(descriptor.id)


async def test_several_donors_share_the_work(run):
    data = noise(12 * MIB)
    donors, taker, descriptor = await donors_and_taker(run, data, *[{"upload_limit": 4 * MIB}] * 3)
    assert await fetch(taker, descriptor, prefer=donors[0].id)
    assert taker.read(descriptor) == data
    assert all(taker.received_from(donor) > MIB for donor in donors)


async def test_a_dead_donor_is_replaced_without_starting_over(run, nursery):
    data = noise(8 * MIB)
    (first,), taker, descriptor = await donors_and_taker(
        run, data, {"upload_limit": 2 * MIB}, chunk_bytes=MIB // 8
    )
    nursery.start_soon(fetch, taker, descriptor)
    await until(lambda: len(arrived(taker, descriptor) or ()) >= 16)
    await first.stop()
    second = run.member()
    second.hold(data, MIB // 8)
    await second.start(taker)
    assert await fetch(taker, descriptor)
    assert taker.read(descriptor) == data
    assert taker.received_from(second) < 6.2 * MIB


async def test_a_slow_donor_does_not_hold_up_the_end(run):
    data = noise(16 * MIB)
    (slow, _), taker, descriptor = await donors_and_taker(
        run, data, {"upload_limit": SLOW}, {}, chunk_bytes=4 * MIB
    )
    assert await fetch(taker, descriptor, prefer=slow.id)
    assert taker.received_from(slow) < 4 * MIB  # not even one whole chunk


async def test_a_chunk_that_takes_longer_than_the_patience_is_still_progress(run):
    (_,), taker, descriptor = await donors_and_taker(run, noise(250_000), {"upload_limit": 50_000})
    assert await fetch(taker, descriptor, patience_s=3)


async def test_so_is_a_chunk_that_a_hub_is_still_receiving(run, nursery):
    hub = await run.member().start(relay=False)
    author = await run.node().start(hub, listen=(), upload_limit=SLOW)
    taker = await run.node().start(hub, listen=())
    await hub.linked(author, taker)
    descriptor = author.hold(noise(8 * SLOW))
    nursery.start_soon(fetch, hub, descriptor)
    assert await fetch(taker, descriptor, patience_s=5)


async def test_promises_alone_do_not_keep_a_fetch_waiting(run, monkeypatch, nursery):
    monkeypatch.setattr(download, "MAX_PROMISED_S", 0.5)
    a, b = await run.pair()
    descriptor = describe(b"nobody's", MIB)

    async def promise():
        while True:
            a.network._links[b.id].post(Coming(artifact=descriptor.id))
            await trio.sleep(0.02)

    nursery.start_soon(promise)
    with trio.fail_after(PATIENCE_S):
        assert not await fetch(b, descriptor, patience_s=0.5)


async def test_a_chunk_longer_than_its_descriptor_says_ends_the_link(run, monkeypatch, nursery):
    (liar,), taker, descriptor = await donors_and_taker(run, noise(1000), {})
    monkeypatch.setattr(liar.store.artifacts, "read_chunk", lambda *_: bytes(1001))
    nursery.start_soon(fetch, taker, descriptor)
    await until(lambda: ("disconnected", liar.id) in taker.events)
    assert taker.refusals[0] == (liar.id, "too_large")


async def test_a_donor_that_never_answers_is_dropped(run, monkeypatch, nursery):
    monkeypatch.setattr(fetcher, "STALL_S", 0.3)
    a, b = await run.pair()
    a.network._links[b.id].note_handlers[fetcher.Get] = lambda get: None
    nursery.start_soon(fetch, b, a.hold(noise(100)))
    await until(lambda: ("disconnected", a.id) in b.events)


@pytest.mark.parametrize("reason", ["bad_chunk", "bad_descriptor"])
async def test_a_lying_donor_is_named_and_an_honest_one_used(run, monkeypatch, nursery, reason):
    data = noise(4 * MIB)
    (liar,), taker, descriptor = await donors_and_taker(run, data, {})
    if reason == "bad_chunk":
        monkeypatch.setattr(liar.store.artifacts, "read_chunk", lambda *_: bytes(MIB))
    else:
        monkeypatch.setattr(liar.store.artifacts, "descriptor", lambda _: describe(bytes(4 * MIB), MIB))
    nursery.start_soon(fetch, taker, descriptor)
    await until(lambda: taker.refusals)
    honest = run.member()
    honest.hold(data)
    await honest.start(taker)
    assert await fetch(taker, descriptor)
    assert taker.read(descriptor) == data
    assert taker.refusals == [(liar.id, reason)]


async def test_a_chunk_damaged_on_the_donor_is_not_sent_and_comes_once_it_is_repaired(run, nursery):
    a, b = await run.pair()
    data = noise(2 * MIB)
    descriptor = a.hold(data)
    path = a.store.artifacts.path(descriptor.id)
    path.chmod(0o644)
    path.write_bytes(bytes(MIB) + data[MIB:])
    nursery.start_soon(fetch, b, descriptor)
    await until(lambda: not a.store.artifacts.has(descriptor.id) and not path.exists())
    a.hold(data)
    assert await fetch(b, descriptor)
    assert (b.read(descriptor), b.refusals) == (data, [])


async def test_a_download_resumes_after_a_restart_and_copies_chunks_it_has(run):
    data = noise(8 * MIB)
    (donor,), taker, descriptor = await donors_and_taker(
        run, data, {"upload_limit": 2 * MIB}, chunk_bytes=MIB // 4
    )
    async with trio.open_nursery() as nursery:
        nursery.start_soon(fetch, taker, descriptor)
        await until(lambda: len(arrived(taker, descriptor) or ()) >= 8)
        nursery.cancel_scope.cancel()
    await taker.stop()
    await donor.stop()
    await taker.start(await donor.start())
    assert await fetch(taker, descriptor)
    resumed_bytes = taker.received_from(donor)
    assert resumed_bytes < 6.2 * MIB
    assert await fetch(taker, donor.hold(data + b"more", MIB // 4))
    assert taker.received_from(donor) - resumed_bytes < 0.1 * MIB


async def test_a_full_disk_is_raised_and_the_next_attempt_works(run, monkeypatch):
    a, b = await run.pair()
    descriptor = a.hold(noise(4 * MIB))

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Download, "write", full)
        with pytest.raises(OSError, match="No space"):
            await fetch(b, descriptor)
    assert await fetch(b, descriptor)


@pytest.mark.parametrize("cap", ["upload_limit", "download_limit"])
async def test_a_cap_holds_and_is_shared_fairly(run, nursery, cap):
    rate = 400_000
    hub, spokes = await run.star(3, **{cap: rate})
    started_at = trio.current_time()
    for seed, spoke in enumerate(spokes):
        giver, taker = (hub, spoke) if cap == "upload_limit" else (spoke, hub)
        # One spoke asks for three artifacts at once, which must earn it no more.
        for copy in range(3 if seed == 0 else 1):
            nursery.start_soon(fetch, taker, giver.hold(noise(8 * MIB, 10 * seed + copy)))

    def moved():
        sent = cap == "upload_limit"
        return [each.sent_bytes if sent else each.received_bytes for each in hub.network.neighbours()]

    await until(lambda: min(moved()) > 50_000)
    before = moved()
    await until(lambda: sum(moved()) > sum(before) + 600_000)
    shares = [now - then for now, then in zip(moved(), before, strict=True)]
    assert sum(moved()) < rate * (trio.current_time() - started_at) + 100_000
    assert math.isclose(min(shares), max(shares), rel_tol=0.25)


@pytest.mark.parametrize("capped", [0, 1])
async def test_messages_and_gossip_overtake_a_chunk(run, nursery, capped):
    donor = await run.member().start(upload_limit=None if capped else SLOW)
    taker = await run.node().start(donor, download_limit=SLOW if capped else None)
    descriptor = donor.hold(noise(8 * MIB), 4 * MIB)
    nursery.start_soon(fetch, taker, descriptor)
    await until(lambda: taker.received_from(donor) > 20_000)
    donor.network.send(taker.id, noise(MIB))
    donor.network.publish(b"news")
    await until(lambda: taker.messages and taker.gossip)
    assert arrived(taker, descriptor) == []


async def test_a_donor_does_not_poll_its_store_and_offers_what_another_thread_adds(run, monkeypatch, nursery):
    a, b = await run.pair()
    descriptor, lookups, has = describe(b"later", MIB), [], a.store.artifacts.has
    monkeypatch.setattr(a.store.artifacts, "has", lambda id_: lookups.append(id_) or has(id_))
    nursery.start_soon(fetch, b, descriptor)
    await until(lambda: lookups)
    assert not await fetch(b, descriptor, patience_s=0.5)
    assert lookups == [descriptor.id]
    await trio.to_thread.run_sync(a.hold, b"later")
    await until(lambda: b.store.artifacts.has(descriptor.id))
    await a.stop()
    assert a.store.artifacts.on_added == []


async def test_a_hub_names_more_chunks_than_fit_in_one_note(run, monkeypatch, nursery):
    monkeypatch.setattr(frames, "MAX_INDEXES_PER_NOTE", 2)
    hub, taker = await run.pair()
    data = noise(1000)
    descriptor = describe(data, 100)
    partial = hub.store.artifacts.download(descriptor)
    for index in range(9):
        partial.write(index, data[100 * index : 100 * (index + 1)])
    partial.close()
    author = await run.member().start(hub)
    author.hold(data, 100)
    monkeypatch.setattr(author.store.artifacts, "read_chunk", lambda *_: None)
    nursery.start_soon(fetch, hub, descriptor)
    await until(lambda: len(arrived(hub, descriptor) or ()) == 9)
    await author.stop()
    nursery.start_soon(fetch, taker, descriptor)
    await until(lambda: len(arrived(taker, descriptor) or ()) == 9)


@pytest.fixture
def slow_rehash(monkeypatch):
    """Opening a partial download blocks, as re-hashing a large one does, until `finish` is set."""
    begun, finish, open_download = threading.Event(), threading.Event(), Download.__init__

    def blocking(*arguments):
        begun.set()
        finish.wait(PATIENCE_S)
        open_download(*arguments)

    monkeypatch.setattr(Download, "__init__", blocking)
    yield begun, finish
    finish.set()


@pytest.mark.parametrize("begun_for", ["this call", "a cancelled call"])
async def test_rehashing_a_partial_download_uses_up_no_patience(run, nursery, slow_rehash, begun_for):
    (a, b), (begun, finish) = await run.pair(), slow_rehash
    descriptor, results = a.hold(noise(1000)), []

    async def call():
        results.append(await fetch(b, descriptor, patience_s=1))

    if begun_for == "a cancelled call":
        async with trio.open_nursery() as earlier:
            earlier.start_soon(fetch, b, descriptor)
            await until(begun.is_set)
            earlier.cancel_scope.cancel()
    nursery.start_soon(call)
    await until(begun.is_set)
    assert not await fetch(b, describe(b"nobody's", MIB), patience_s=2)  # a longer patience runs out
    finish.set()
    await until(lambda: results)
    assert results == [True]
