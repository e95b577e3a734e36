"""The vectors of protocols/rounds.md. Weights and windows were worked out from that page."""

import json

import pytest

from p2pd.core.extras import Timing
from p2pd.core.presence import Presence
from p2pd.core.records import Amendment, Candidate, Head
from p2pd.rounds.pace import pace_for
from p2pd.rounds.rules import Rules
from p2pd.rounds.weighing import Context, weigh
from tests.harness import ROOT
from tests.simulation import records
from tests.tensors import reference


def cases(name):
    found = json.loads((ROOT / f"protocols/vectors/{name}.json").read_text())["cases"]
    return pytest.mark.parametrize("case", found, ids=[each["name"] for each in found])


@cases("records")
def test_a_record_has_its_id(case):
    (kind,) = (each for each in (Amendment, Candidate, Head, Presence) if each.domain == case["domain"])

    assert kind.model_validate_json(json.dumps(case["record"])).id == case["id"]
    assert reference.digest(case["domain"], case["record"]) == case["id"]


@cases("weighing")
def test_weighing(case):
    limits = {name: case[name] for name in ("min_peers", "max_weight")}
    manifest, genesis = records.found("vectors", case["protocol"], **limits)
    rules, usual = Rules.first(manifest), records.credential(99)
    line = [records.sign(usual, Head.first(genesis, case["protocol"]))]
    for sequence in range(4):
        signed = records.candidate(usual, line[0].head, sequence=sequence, **case["recent"])
        line.insert(
            0, records.child(usual, line[0].head, weigh(Context(line), [signed.candidate], rules), [signed])
        )
    candidates = [
        records.candidate(
            records.credential(n), line[c["late"]].head, work=c["work"], norm=c["norm"]
        ).candidate
        for n, c in enumerate(case["candidates"])
    ]

    weighing = weigh(Context(line[:4]), candidates, rules)
    found = {id_: {"left_out": refusal.reason} for id_, refusal in weighing.left_out.items()}
    found |= {
        part.candidates[0]: {"weight": part.weight, "scale": part.scale} for part in weighing.contributions
    }
    for candidate, given in zip(candidates, case["candidates"], strict=True):
        assert given == {name: given[name] for name in ("work", "norm", "late")} | found[candidate.id]


@cases("windows")
def test_the_window(case):
    pace = pace_for(Timing(**case["timing"]), case.get("run_s"))

    assert (pace.window_s, pace.limit) == (case["window_s"], case["limit"])
