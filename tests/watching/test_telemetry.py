"""What peers say of themselves is bounded, and bears on nothing."""

import json

import pytest

from p2pd.control.learner_messages import DeviceUse, devices_of
from p2pd.core.extras import MAX_EXTRAS_CHARS, DatasetSize, Extras, read_extras
from p2pd.core.telemetry import Telemetry, extras_text, read_telemetry
from p2pd.daemon.operator.own_telemetry import device_groups
from p2pd.rounds.pace import reported_timing
from tests.watching.support import TIMING, MadeUpRun

EXTRAS = Extras(name="a", timing=TIMING, data=DatasetSize(dataset="0" * 16, work=10))


def cards(count, name="NVIDIA H100 80GB HBM3"):
    return tuple(
        DeviceUse(device=f"cuda:{n}", name=name.format(n), memory_bytes=10**11) for n in range(count)
    )


def test_sixteen_cards_arrive_as_they_were_told():
    sent = Telemetry(work_per_s=1e5, learning_rate=2e-4, devices=device_groups(cards(16)), warnings=("disk",))
    text = extras_text(EXTRAS, sent)
    assert (read_telemetry(text), read_extras(text)) == (sent, EXTRAS)
    assert devices_of(read_telemetry(text)) == cards(16)


def test_what_does_not_fit_is_left_out_and_the_timing_never_is():
    extras = EXTRAS.replace(name="\x01" * 64)
    text = extras_text(
        extras, Telemetry(work_per_s=5.0, devices=device_groups(cards(99, "{}" + "\x02" * 900)))
    )
    assert len(text) <= MAX_EXTRAS_CHARS
    assert (read_extras(text), read_telemetry(text)) == (extras, Telemetry(work_per_s=5.0))


@pytest.mark.parametrize(
    "said",
    [
        {"work_per_s": 1e300},
        {"work_per_s": float("nan")},
        {"learning_rate": -1},
        {"warnings": ["\x1b[2J"]},
        {"warnings": ["a"] * 17},
        {"devices": [{"name": "x" * 49, "ids": ["cpu"]}]},
        {"wait": {"peer_id": "<b>", "share": 0.5}},
        {"version": 2},
        "text",
    ],
    ids=str,
)
def test_telemetry_past_a_limit_says_nothing_and_leaves_head_and_window_alone(tmp_path, said):
    plain, spoilt = EXTRAS.text(), json.dumps(EXTRAS.model_dump() | {"telemetry": said})
    assert read_telemetry(spoilt) is None
    outcomes = []
    for number, text in enumerate((plain, spoilt)):
        line = MadeUpRun(tmp_path / str(number), "abc").add_round(text=text).line
        head = line[0].head
        weights = [(part.weight, part.scale) for part in head.contributions]
        outcomes.append((reported_timing(line), weights, head.work, head.clock_s, head.travel))
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][0] == TIMING


def test_what_a_later_release_adds_is_passed_over():
    text = json.dumps({"telemetry": {"work_per_s": 3, "volts": 12, "warnings": ["too_hot"]}})
    assert read_telemetry(text) == Telemetry(work_per_s=3.0, warnings=("too_hot",))
