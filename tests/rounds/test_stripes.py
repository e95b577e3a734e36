"""What a striped head's records must show, and that the largest swarm's fit."""

import pytest

from p2pd.core.canonical import MAX_RECORD_BYTES
from p2pd.core.extras import MAX_EXTRAS_CHARS
from p2pd.core.recipe import Recipe, plan_of
from p2pd.core.records import Head
from p2pd.core.stripes import MAX_STRIPES, MAX_TRAINERS, Stripe, StripeReduction
from p2pd.daemon.learner.seat import require_room
from p2pd.rounds.messages import Message, Records
from p2pd.rounds.validity import Validator
from p2pd.rounds.weighing import Context, weigh
from tests.simulation import records
from tests.tensors.support import refused

RUN = records.found("stripes", 2, values=1 << 20, merge={"stripe_above": 2})
FIRST = records.sign(records.credential(0), Head.first(RUN[1], 2))


def striped(authors, count, **fields):
    cuts = [records.candidate(records.credential(index), FIRST.head, **fields) for index in range(authors)]
    cuts = tuple(sorted(cuts, key=lambda each: each.candidate.id))
    parts = weigh(Context([FIRST]), [each.candidate for each in cuts], Validator(*RUN).rules).contributions
    plan, stripes, reductions = plan_of(FIRST.head.id, parts, cuts, count), [], []
    for stripe in range(count):
        pair, artifact = [records.credential(2 * stripe + n) for n in (0, 1)], records.artifact(stripe)
        stripes.append(Stripe(artifact=artifact, reducers=tuple(each.peer_id for each in pair)))
        said = {
            "run": RUN[1].run,
            "plan": plan.id,
            "stripe": stripe,
            "slicings": "0" * 64,
            "artifact": artifact,
        }
        reductions += [
            records.signer(each).reduction(StripeReduction(reducer=each.peer_id, **said)) for each in pair
        ]
    head = Recipe(FIRST.head, parts, cuts, stripes=tuple(stripes)).head(*records.merge(FIRST.head, parts))
    return records.sign(records.credential(0), head, cuts, reductions=tuple(reductions))


def judge(signed, run=RUN):
    Validator(*run).check_signers(signed)
    Validator(*run).check_head(signed, Context([FIRST]))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"plan": "1" * 64}, "another merge"),
        ({"stripe": 2}, "another merge"),
        ({"slicings": "1" * 64}, "different slices"),
        ({"reducer": records.credential(1).peer_id}, "by one reducer"),
        ({"artifact": records.artifact("other")}, "two reducers"),
    ],
)
def test_each_stripe_needs_two_reducers_on_this_very_merge(change, words):
    signed = striped(4, 2)
    judge(signed)
    first, *rest = signed.reductions

    with refused("bad_reductions", words):
        judge(signed.replace(reductions=(first.replace(reduction=first.reduction.replace(**change)), *rest)))


def test_one_reducer_does_not_count_twice():
    signed = striped(4, 1)
    (stripe,) = signed.head.stripes
    head = signed.head.replace(stripes=(stripe.replace(reducers=stripe.reducers[:1] * 2),))

    with refused("bad_reductions", "two reducers"):
        judge(signed.replace(head=head))


def test_a_run_without_the_setting_takes_no_striped_head():
    with refused("bad_reductions", "no striped rounds"):
        judge(striped(4, 2), (records.found("whole", 2)[0], RUN[1]))


def test_the_largest_swarms_head_fits_a_message_and_one_more_trainer_is_refused():
    signed = striped(MAX_TRAINERS, MAX_STRIPES, extras="x" * MAX_EXTRAS_CHARS)
    payload = Message(records=Records(heads=(signed,))).encode()

    assert len(payload) < MAX_RECORD_BYTES / 8
    judge(Message.decode(payload).records.heads[0])
    require_room(signed.head, records.credential(7).peer_id)
    with refused("swarm_full", "1,000 trainers"):
        require_room(signed.head, records.credential(MAX_TRAINERS).peer_id)
    require_room(signed.head.replace(round=9), records.credential(MAX_TRAINERS).peer_id)
