"""The rules that protocol 2 adds for a head, each broken once."""

import pytest

from p2pd.core.errors import Refusal
from p2pd.core.presence import Presence
from p2pd.core.records import Amendment, Head
from p2pd.rounds.validity import Validator
from p2pd.rounds.weighing import LOOKBACK, Context, weigh
from tests.simulation import records

MANIFEST, GENESIS = records.found("joins", 2, min_peers=2)
A, B, C, D = map(records.credential, range(4))
RULES = Validator(MANIFEST, GENESIS).rules


def extend(line, authors, *, work=100, **more):
    """`line` is newest first."""
    start = line[0].head
    cuts = [records.candidate(author, start, work=work, sequence=start.round) for author in authors]
    weighing = weigh(Context(line[:LOOKBACK]), [each.candidate for each in cuts], RULES)
    return [records.child(authors[0], start, weighing, cuts, **more), *line]


def grown(authors, rounds):
    line = [records.sign(A, Head.first(GENESIS, 2))]
    for _ in range(rounds):
        line = extend(line, authors)
    return line


HEAVY, LIGHT = grown((A, B), 5), grown((C, D), 3)
JOINED = extend(HEAVY, (A, B), branches=(LIGHT[0].as_branch,))


def verdict(line, judge=None, **changes):
    judge = judge or Validator(MANIFEST, GENESIS)
    signed = line[0].replace(head=line[0].head.replace(**changes))
    try:
        judge.check_signers(signed)
        judge.check_head(signed, Context(line[1 : 1 + LOOKBACK]))
    except Refusal as refusal:
        return refusal.reason
    return "valid"


def presence(author, **fields):
    return records.signer(author).presence(
        Presence(run=GENESIS.run, author=author.peer_id, epoch=0, **fields)
    )


def test_a_join_adds_the_branchs_work():
    (join,) = JOINED[0].head.joins

    assert (join.own_work, join.work, JOINED[0].head.work) == (1200, 600, 1800)
    assert verdict(JOINED) == "valid"


@pytest.mark.parametrize(
    "changes",
    [
        {"joins": (JOINED[0].head.joins[0].replace(own_work=1),)},
        {"tally": HEAVY[0].head.tally},
        {"travel": 1e6},
        {"clock_s": 1e6},
        {"passes": 3.0},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_figure_that_does_not_follow_is_refused(changes):
    assert verdict(JOINED, **changes) == "wrong_figures"


def test_a_branch_cannot_be_joined_twice():
    again = extend(JOINED, (A, B))
    head = again[0].head.replace(joins=JOINED[0].head.joins, work=again[0].head.work + 600)
    again[0] = again[0].replace(head=head, branches=JOINED[0].branches)

    assert verdict(again) == "wrong_weighing"


def test_a_candidate_that_came_with_a_branch_cannot_count_again():
    cuts = LIGHT[1].candidates
    weighing = weigh(Context(JOINED[:LOOKBACK]), [each.candidate for each in cuts], RULES)

    assert verdict([records.child(A, JOINED[0].head, weighing, cuts), *JOINED]) == "counted_twice"


def test_a_branch_of_another_epoch_is_refused():
    branch = LIGHT[0].as_branch.replace(head=LIGHT[0].head.replace(epoch=1))

    assert verdict(extend(HEAVY, (A, B), branches=(branch,))) == "old_epoch"


@pytest.mark.parametrize("revocation", [{"revoke_peer": D.peer_id}, {"revoke_grant": D.grant.id}])
def test_a_branch_with_a_revoked_author_is_refused(revocation):
    judge = Validator(MANIFEST, GENESIS)
    amendment = Amendment(version=2, run=GENESIS.run, number=1, after=HEAVY[0].head.id, **revocation)
    judge.amend(amendment)

    assert verdict(JOINED, judge, amendments=1, last_amendment=amendment.id) == "revoked_branch"


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ({"round": 5}, "valid"),
        ({"round": 2}, "too_few_peers"),
        ({"round": 2, "done_at": 500}, "valid"),
        ({"round": 2, "done_at": 200}, "too_few_peers"),
    ],
    ids=["in mid-step", "in mid-step long ago", "done", "done, and then trained on"],
)
def test_a_presence_counts_towards_min_peers_while_it_holds(said, expected):
    assert verdict(extend(HEAVY, (A,), presences=(presence(B, **said),))) == expected
