"""Each rule that a head must obey, broken once."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from p2pd.core.errors import Refusal
from p2pd.core.records import MAX_TOTAL, Amendment, Head
from p2pd.rounds.rules import Rules
from p2pd.rounds.validity import Validator
from p2pd.rounds.weighing import LOOKBACK, WORK_CAP, Context, weigh
from tests.simulation import records

MANIFEST, GENESIS = records.found("rules", count=9, min_peers=2)
A, B, C, D = map(records.credential, range(4))


def extend(line, candidates, manifest=MANIFEST):
    """`line` is newest first."""
    weighing = weigh(Context(line[:LOOKBACK]), [each.candidate for each in candidates], Rules.first(manifest))
    return [records.child(A, line[0].head, weighing, candidates), *line]


def cuts(line, *authors, late=0, **options):
    start = line[late].head
    return [records.candidate(author, start, **{"sequence": start.round} | options) for author in authors]


def grown(rounds):
    line = [records.sign(A, Head.first(GENESIS))]
    for _ in range(rounds):
        line = extend(line, cuts(line, A, B, C))
    return line


LINE = grown(5)


def verdict(line, judge=None, **changes):
    signed = line[0].replace(head=line[0].head.replace(**changes))
    judge = judge or Validator(MANIFEST, GENESIS)
    try:
        judge.check_signers(signed)
        judge.check_head(signed, Context(line[1 : 1 + LOOKBACK]))
    except Refusal as refusal:
        return refusal.reason
    return "valid"


def with_extra(*extra):
    return extend(LINE, [*cuts(LINE, A, B), *extra])


def altered(**changes):
    (signed,) = cuts(LINE, D)
    return signed.replace(candidate=signed.candidate.replace(**changes))


def test_the_heads_own_fields():
    (first, *others) = LINE[0].head.contributions
    assert verdict(LINE) == "valid"
    assert verdict(LINE, round=7) == verdict(LINE, epoch=1) == "bad_round"
    assert verdict(LINE, work=LINE[0].head.work + 1) == "wrong_weighing"
    assert verdict(LINE, contributions=(first.replace(weight=1e6), *others)) == "wrong_weighing"
    assert verdict(LINE, momentum=None) == "bad_momentum"
    assert verdict(LINE, weights=GENESIS.weights.replace(length=1 << 40)) == "too_large"
    assert verdict(extend(LINE, cuts(LINE, A))) == "too_few_peers"
    assert (verdict(grown(9)), verdict(grown(10))) == ("valid", "past_count")


def test_which_candidates_may_join():
    sibling = extend(LINE[1:], cuts(LINE[1:], A, B))
    cousin = extend(extend(LINE[2:], cuts(LINE[2:], A, B)), cuts(LINE[1:], D))
    assert verdict(with_extra(*cuts(LINE, D, late=2))) == "valid"
    assert verdict(with_extra(*cuts(sibling, D))) == "valid"
    assert verdict(with_extra(*cuts(cousin, D))) == "off_chain"
    assert verdict(with_extra(*cuts(LINE, D, late=3))) == "too_old"
    assert verdict(with_extra(*cuts(LINE, C, late=1))) == "counted_twice"
    assert verdict(with_extra(*cuts(LINE, C, sequence=4, work=101))) == "counted_twice"
    assert verdict(with_extra(altered(schema_hash="2" * 64))) == "schema_hash"
    assert verdict(with_extra(altered(layout_hash="2" * 64))) == "layout_hash"
    assert verdict(with_extra(altered(delta=GENESIS.weights.replace(length=1 << 40)))) == "too_large"


def test_forged_ancestors_cannot_break_the_arithmetic():
    """A joiner judges a head by ancestors that it cannot judge in turn."""
    with pytest.raises(ValidationError):
        LINE[0].head.contributions[0].replace(work=0)
    forged = [LINE[0].replace(head=LINE[0].head.replace(work=MAX_TOTAL - 1)), *LINE[1:]]
    assert verdict(extend(forged, cuts(forged, A, B))) == "too_large"


def test_an_amendment_binds_only_the_heads_that_count_it():
    judge = Validator(MANIFEST, GENESIS)
    amendment = Amendment(run=MANIFEST.id, number=1, after=LINE[0].head.id, revoke_peer=C.peer_id)
    assert not judge.amend(amendment.replace(number=2))
    assert judge.amend(amendment)
    assert (verdict(LINE, judge), verdict(LINE, judge, amendments=1)) == ("valid", "revoked")


def test_with_two_authors_recent_heads_set_the_cap():
    head = extend(LINE, [*cuts(LINE, A), *cuts(LINE, B, work=10**9, norm=1e9)])[0].head
    assert sorted(part.work for part in head.contributions) == [100, WORK_CAP * 100]
    assert min(part.scale for part in head.contributions) < 1e-8


@given(
    st.lists(
        st.tuples(st.integers(0, 5), st.integers(0, 2), st.integers(1, 10**6), st.floats(0, 1e6)),
        min_size=1,
        max_size=14,
    ),
    st.randoms(),
)
def test_a_sound_proposers_head_is_valid_whatever_it_was_offered(offers, chance):
    candidates = [
        cuts(LINE, records.credential(author), late=late, work=work, norm=norm, sequence=100 + index)[0]
        for index, (author, late, work, norm) in enumerate(offers)
    ]
    line = extend(LINE, candidates)
    chance.shuffle(candidates)

    assert extend(LINE, candidates)[0] == line[0]
    assert verdict(line) == (
        "valid" if len({p.author for p in line[0].head.contributions}) > 1 else "too_few_peers"
    )


def test_a_heads_clock_and_passes_must_follow_from_its_candidates():
    manifest, genesis = records.found("rules", protocol=2, epochs=1.0)
    judge, line = Validator(manifest, genesis), [records.sign(A, Head.first(genesis, 2))]
    for clock_s in (5.0, 9.0):
        line = extend(line, cuts(line, A, B, clock_s=clock_s, pass_work=400), manifest)

    assert (line[0].head.clock_s, line[0].head.passes, verdict(line, judge)) == (9, 1, "valid")
    assert verdict(line, judge, clock_s=1e9) == verdict(line, judge, passes=None) == "wrong_figures"
    assert verdict(extend(line, cuts(line, A, B), manifest), judge) == "past_count"
