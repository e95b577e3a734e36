"""What `p2pd ping` and a dial back ask of a peer."""

import pytest

from p2pd.net.diagnostics import speed
from p2pd.net.errors import LinkError
from p2pd.net.frames import MAX_STREAMS
from p2pd.net.peers.dialback import may_dial

pytestmark = pytest.mark.slow


async def test_a_measurement_shows_each_cap_and_leaves_the_link_usable(run, monkeypatch):
    monkeypatch.setattr(speed, "SEND_S", 0.5)
    a, b = await run.pair(upload_limit=400_000, download_limit=100_000)
    measured = await b.network.measure(a.id, 3)
    assert len(measured.rtts_s) == 3
    assert all(measured.rtts_s)
    assert 0 < measured.upload_bytes_per_s < 1.2 * 400_000
    assert 0 < measured.download_bytes_per_s < 1.2 * 100_000
    assert await b.network.fetch(a.hold(b"after").ref, patience_s=60)


async def test_measurements_leave_no_stream_behind(run, monkeypatch):
    monkeypatch.setattr(speed, "SEND_S", 0.001)
    a, b = await run.pair()
    for _ in range(MAX_STREAMS + 4):
        await b.network.measure(a.id, 1)
    assert (a.events, a.refusals) == ([("connected", b.id)], [])


async def test_only_a_neighbour_can_be_measured(run):
    with pytest.raises(LinkError, match="not connected"):
        await (await run.member().start()).network.measure(run.node().id, 1)


@pytest.mark.parametrize(
    ("host", "asker", "allowed"),
    [
        ("127.0.0.1", "127.0.0.1", True),
        ("127.0.0.1", "10.0.0.2", False),
        ("::ffff:127.0.0.1", "10.0.0.2", False),
        ("0.0.0.0", "10.0.0.2", False),
        ("fe80::1", "10.0.0.2", False),
        ("10.0.0.3", "10.0.0.2", True),
        ("10.0.0.3", "100.0.0.1", False),
        ("100.0.0.2", "100.0.0.1", True),
        ("100.0.0.2", "10.0.0.2", True),
    ],
)
def test_a_dial_back_goes_no_nearer_than_the_asker(host, asker, allowed):
    assert may_dial(host, asker) is allowed
