"""The process that watches over a learner's ranks. Shell scripts stand in for them."""

import sys

import pytest

from p2pd.control.wire import error_line
from p2pd.core.errors import P2pdError
from p2pd.core.home import Home
from p2pd.learner.builtin import launch
from p2pd.learner.builtin.process import expected_failure
from tests.harness import PATIENCE_S, alive, program

RUNS_ON = "read line"  # until its pipe is closed


def failing_with(text):
    return f"cat <<'END'\n{error_line(expected_failure(RuntimeError(text))).decode()}END\nexit 1"


LOST = failing_with("gloo: Connection closed by peer")


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    def run(*ranks):
        for rank, script in enumerate(ranks):
            program(tmp_path / f"rank-{rank}", script)
        start = (
            f'cd "{tmp_path}"; shift 6; echo $$ > "pid-$1"\n'
            f'until [ "$(cat pid-* | wc -l)" = {len(ranks)} ]; do sleep 0.01; done\n'
            'exec "./rank-$1"'
        )
        monkeypatch.setattr(sys, "executable", str(program(tmp_path / "python", start)))
        launch._supervise_ranks(Home(tmp_path), len(ranks), tmp_path / "rendezvous")

    monkeypatch.setattr(launch, "_VERDICT_S", PATIENCE_S)
    yield run
    assert not any(alive(int(file.read_text())) for file in tmp_path.glob("pid-*"))


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        ((RUNS_ON, "kill -9 $$"), "Rank 1 of 2 was killed by signal 9"),
        (("exit 3", RUNS_ON, RUNS_ON), "Rank 0 of 3 failed with exit code 3"),
        ((LOST, f"sleep 0.1\n{failing_with('CUDA out of memory')}"), "ran out of memory"),
        ((LOST, "exit 0"), "lost touch"),
    ],
    ids=["killed", "failed", "cause-comes-late", "no-cause"],
)
def test_a_rank_that_fails_ends_them_all_and_the_cause_is_named(supervise, ranks, words):
    with pytest.raises(P2pdError, match=words):
        supervise(*ranks)
