"""What the merge makes of buffers that are out of line."""

import numpy as np
import pytest

from p2pd import weights
from p2pd.core.manifest import MergeSettings
from p2pd.tensors.exchange import Term, outer_step, screen_buffers
from tests.tensors import reference
from tests.tensors.support import spec, write_delta

LOWEST = float(np.finfo(np.float32).min)
VAR, MEAN = "bn.running_var", "bn.running_mean"


def merge(folder, parent, offers, rule="mean", trim=0.0):
    """Each offer is its buffers' values, a weight and perhaps an author. Gives the head and the verdicts."""
    specs = (*(spec(path, 3, role="buffer") for path in sorted(parent)), spec("w", 3))

    def filled(buffers, w):
        return {path: np.full(3, value, np.float32) for path, value in (buffers | {"w": w}).items()}

    terms = [
        Term((write_delta(folder, index, filled(buffers, index), specs),), weight, 1.0, *author)
        for index, (buffers, weight, *author) in enumerate(offers)
    ]
    before, after = weights.save(filled(parent, 0), folder / "parent", force=True), folder / "next"
    settings = MergeSettings(rule=rule, root_ema=1.0, momentum=0.0, codec="fp32", trim=trim)
    outer_step(before, None, terms, specs, settings, weights_out=after, momentum_out=folder / "unused")
    head = {path: float(values[0]) for path, values in weights.load(after.read_bytes()).items()}
    return head, screen_buffers(before, terms, specs, "fp32")


# The parent, each contribution's value and weight, those that are left out, and those that are blamed.
CASES = {
    "one of three is far too large": (1, [(1, 1), (1.2, 1), (6e4, 1)], [2], [2]),
    "one of three is far too small": (1, [(1e-5, 1), (1, 1), (1.2, 1)], [0], [0]),
    "the heavier of two is too large": (1, [(1, 2), (6e4, 3)], [1], [1]),
    "the heavier of two is too small": (1, [(0.9, 2), (1e-5, 3)], [1], [1]),
    "the fast node is too large": (1, [(1.01, 1), (0.99, 1), (6e4, 1000)], [2], [2]),
    "the fast node is too small": (1, [(1.01, 1), (0.99, 1), (1e-5, 1000)], [2], [2]),
    "a slow node is too large": (1, [(1, 1000), (6e3, 1)], [1], [1]),
    "two slow nodes are too large": (1, [(1, 1000), (6e3, 1), (6e3, 1)], [1, 2], [1, 2]),
    "an author has one vote": (1, [(1, 1, "a"), (6e4, 1, "b"), (6e4, 1, "b")], [1, 2], [1, 2]),
    "spoilt from the start": (0, [(0.5, 1), (0.4, 1), (120, 1)], [2], [2]),
    "a lone author": (1, [(6e4, 1)], [], []),
    "different data": (1, [(0.2, 1), (1, 1), (5, 1)], [], []),
    "all leave zero": (0, [(300, 1), (500, 1)], [], []),
    "all stay at zero": (0, [(0, 1), (0, 1)], [], []),
    "all change fast": (1, [(1e-4, 1), (2e-4, 1), (3e-4, 1)], [], []),
    "the fast node falls ahead of the slow": (1, [(0.9, 1), (0.9, 1), (1e-4, 1000)], [], []),
    "the fast node rises ahead of the slow": (0, [(5, 1), (5, 1), (500, 1000)], [], []),
    "a slow node lags": (1, [(1e4, 1000), (1e4, 1000), (100, 1)], [2], []),
    "a mask": (LOWEST, [(LOWEST, 3), (LOWEST, 1 << 40), (LOWEST, 1 / 3)], [], []),
    "a mask is wiped": (LOWEST, [(LOWEST, 1), (0, 1)], [1], [1]),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_a_buffer_is_the_mean_of_those_in_line_and_every_delta_counts(tmp_path, case):
    parent, offers, left_out, blamed = CASES[case]
    head, verdicts = merge(tmp_path, {"b": parent}, [({"b": value}, *rest) for value, *rest in offers])

    values, work = (np.array([offer[column] for offer in offers], float) for column in (0, 1))
    expected = np.average(np.delete(values, left_out), weights=np.delete(work, left_out))
    assert head["b"] == pytest.approx(expected, rel=1e-6)
    assert head["w"] == pytest.approx(np.average(range(len(offers)), weights=work))
    assert [index for index in range(len(offers)) if verdicts["b"].strays(index)] == blamed


def test_the_screening_is_the_specified_one(tmp_path):
    rng, left_out = np.random.default_rng(0), 0
    for _ in range(60):
        parent = {MEAN: 10 ** rng.uniform(-2, 2), VAR: 10 ** rng.uniform(-2, 2)}
        work = (10 ** rng.uniform(0, 3, rng.integers(1, 6))).tolist()
        offers = [({path: 10 ** rng.uniform(-3, 3) for path in parent}, weight) for weight in work]
        _, verdicts = merge(tmp_path, parent, offers)
        for path, verdict in verdicts.items():
            floor = parent[VAR] ** 0.5 / 4 if path == MEAN else 0
            kept = reference.in_line([parent[path]], [[each[path]] for each, _ in offers], work, floor)
            assert kept == np.flatnonzero(verdict.kept).tolist()
            left_out += len(offers) - len(kept)
    assert left_out > 60


def test_protocol_1_merges_every_buffer(tmp_path):
    head, _ = merge(tmp_path, {"b": 1}, [({"b": value}, 1) for value in (1, 2, 6e4)], rule=None)
    assert head["b"] == 20001


def test_a_trimmed_mean_takes_those_that_are_kept(tmp_path):
    head, _ = merge(tmp_path, {"b": 1}, [({"b": value}, 1) for value in (1, 2, 6e4)], trim=0.4)
    assert head["b"] == 1.5


@pytest.mark.parametrize(("third", "expected"), [(0.9, 0.3), (90, 0)])
def test_a_running_mean_is_judged_beside_its_spread(tmp_path, third, expected):
    offers = [({MEAN: mean, VAR: 1}, 1) for mean in (1e-4, -1e-4, third)]
    head, _ = merge(tmp_path, {MEAN: 1e-4, VAR: 1}, offers)
    assert head[MEAN] == pytest.approx(expected)
