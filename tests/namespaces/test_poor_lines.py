"""Delay, loss and a thin line cost time, and no work."""

import pytest

from tests.namespaces import poor_lines
from tests.namespaces.internet import obstacle

pytestmark = pytest.mark.long


def test_with_100_ms_1_percent_loss_and_20_mbit_nearly_all_work_is_merged(internet, cluster):
    if why := obstacle(shaping=True):
        pytest.skip(why)
    # A tenth of the benchmark's window and of its model. Round trips and retransmissions take as long.
    outcome = poor_lines.train(
        internet, cluster, rounds=8, window_s=6, values=250_000, congestion="cubic", to_the_end=False
    )

    assert outcome.ping["rtt_s"] >= poor_lines.ROUND_TRIP_MS / 1000
    assert 0 < outcome.ping["download_bytes_per_s"] < poor_lines.MBIT_PER_S * 1e6 / 8
    assert outcome.merged >= 0.95 * outcome.cut > 0
    assert len({candidate["peer_id"] for head in outcome.heads for candidate in head["candidates"]}) == 3
    assert outcome.disconnections == 0
