"""What is particular to `int2`: its precision, and a file that joins all tensors."""

import numpy as np
import pytest

from p2pd import weights
from p2pd.tensors import exchange
from p2pd.tensors.run_files import open_delta
from tests.tensors.support import f32, refused, spec, write_delta

LARGEST = float(np.finfo(np.float32).max)
SPECS = (spec("a", 2, 3), spec("b", 3, 2), spec("mean", 2, role="buffer"))
CUT = {each.path: np.ones(each.shape, np.float32) for each in SPECS}


def sent(folder, values, name="d", residual_in=None):
    specs, decoded = (spec("w", len(values)),), np.empty(len(values))
    path = write_delta(folder, name, {"w": f32(*values)}, specs, "int2", residual_in)
    open_delta(path, specs, "int2")["w"].fill(0, decoded)
    return decoded


def test_normal_values_lose_no_more_than_under_the_best_four_levels(tmp_path):
    values = np.random.default_rng(0).normal(size=20_000)
    assert np.mean((sent(tmp_path, values) - values) ** 2) < 0.1175


def test_a_few_large_values_among_zeros_arrive_at_once(tmp_path):
    values = [0.0] * 100 + [-3.0, 3.0] + [0.0] * 29
    assert sent(tmp_path, values).tolist() == values


def test_what_is_rounded_away_does_not_pile_up(tmp_path):
    rng, owed, residual = np.random.default_rng(1), np.zeros(1024), None
    steady = rng.standard_t(2, 1024)
    for round_ in range(60):
        owed += steady - sent(tmp_path, steady, round_, residual)
        residual = tmp_path / f"{round_}-residual"
    assert owed == pytest.approx(weights.load(residual)["w"], abs=1e-3)
    assert np.linalg.norm(owed) < 3 * np.linalg.norm(steady)


@pytest.mark.parametrize("peak", [0, 1e-45, 1e-39, 1e-30, LARGEST])
def test_extreme_magnitudes_stay_finite_and_never_grow(tmp_path, peak):
    values = f32(*np.linspace(-1, 1, 131) * peak).astype(float)
    assert np.abs(sent(tmp_path, values)).max() <= peak
    assert np.abs(weights.load(tmp_path / "d-residual")["w"]).max() <= values.max()


def test_the_header_does_not_grow_with_the_tensors(tmp_path):
    specs = [spec(f"layers.{index}.lora_A.default.weight", 8, 32) for index in range(100)]
    path = write_delta(tmp_path, "d", {s.path: np.ones(s.shape, np.float32) for s in specs}, specs, "int2")
    assert path.stat().st_size < 100 * 8 * 32 * 2.25 / 8 + 350


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"p2pd:magnitudes": np.array([0, 0, 0, 0x7F80], np.uint16)}, "not_finite"),
        ({"p2pd:magnitudes": np.zeros(2, np.uint16)}, "bad_layout"),
        ({"p2pd:values": np.zeros(5, np.uint8)}, "bad_layout"),
        ({"p2pd:values": None}, "bad_layout"),
        ({"mean": f32(1, 2, 3)}, "bad_layout"),
        ({"a": f32(1)}, "bad_layout"),
    ],
)
def test_screening_names_what_is_wrong(tmp_path, changes, reason):
    good = weights.load(write_delta(tmp_path, "d", CUT, SPECS, "int2"))
    stored = {path: array for path, array in (good.stored | changes).items() if array is not None}
    bad = weights.save(weights.Tensors(stored, None, good.metadata), tmp_path / "bad")
    with refused(reason):
        exchange.screen_delta(bad, SPECS, "int2")


def test_a_delta_of_another_model_with_as_many_values_is_refused(tmp_path):
    path = write_delta(tmp_path, "d", CUT, SPECS, "int2")
    with refused("layout_hash"):
        exchange.screen_delta(path, (spec("a", 3, 2), *SPECS[1:]), "int2")
