"""Ids, signatures, and decoding whatever a peer may send."""

import contextlib

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from p2pd.core.canonical import pack, unpack
from p2pd.core.errors import Refusal
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from p2pd.core.records import Head, SignedCandidate, SignedHead
from p2pd.core.text import printable
from p2pd.rounds.messages import Message, Records
from p2pd.rounds.rules import Rules
from p2pd.rounds.weighing import Context, weigh
from tests.simulation import records

OWNER, AUTHOR, STRANGER = (Key(bytes([n]) * 32) for n in (1, 2, 3))
MANIFEST = records.found("records")[0].replace(owner=OWNER.public)
FIRST = Head.first(records.found("records")[1].replace(run=MANIFEST.id))


def member(key, owner=OWNER):
    return Token.issue(owner, MANIFEST.id).enrol(key.public)


def proposal(key=AUTHOR, credential=None):
    credential = credential or member(key)
    candidate = SignedCandidate.sign(
        records.candidate(member(AUTHOR), FIRST).candidate, AUTHOR, member(AUTHOR)
    )
    weighing = weigh(Context([records.sign(credential, FIRST)]), [candidate.candidate], Rules.first(MANIFEST))
    head = records.child(credential, FIRST, weighing, [candidate]).head
    return SignedHead.sign(head, key, credential, (candidate,))


def test_equal_merges_are_one_head_whoever_proposes():
    ours, theirs = proposal(), proposal(STRANGER)
    ours.verify(MANIFEST)
    theirs.verify(MANIFEST)
    assert ours.head.id == theirs.head.id != ours.head.replace(work=ours.head.work + 1).id
    assert SignedHead.decode(ours.encode()) == ours


def test_the_encoding_ignores_the_order_of_keys():
    assert pack({"b": 1, "a": {"y": 2.0, "x": (1,)}}) == pack({"a": {"x": [1], "y": 2.0}, "b": 1})


def spoil_candidate(signed, **changes):
    return signed.replace(candidates=(signed.candidates[0].replace(**changes),))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda s: s.replace(head=s.head.replace(work=7)), "bad_signature"),
        (lambda s: s.replace(passed_over=(OWNER.public,)), "bad_signature"),
        (lambda s: s.replace(head=s.head.replace(run="2" * 64)), "wrong_run"),
        (lambda s: proposal(STRANGER, member(STRANGER, owner=STRANGER)), "not_a_member"),
        (lambda s: spoil_candidate(s, signature=s.signature), "bad_signature"),
        (lambda s: spoil_candidate(s, credential=member(STRANGER)), "not_a_member"),
    ],
)
def test_a_forgery_is_refused_by_name(spoil, reason):
    with pytest.raises(Refusal) as refused:
        spoil(proposal()).verify(MANIFEST)
    assert refused.value.reason == reason


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        b"\x91" * 100_000,
        b"\xdd\xff\xff\xff\xff",
        b"\x81\x90\x01",
        b"\x81\xa1\xff\x01",
        pack({"version": 2}),
    ],
    ids=["empty", "deep", "claims billions", "array as key", "not UTF-8", "newer"],
)
def test_a_malformed_message(payload):
    with pytest.raises(Refusal) as refused:
        Message.decode(payload)
    assert refused.value.reason == "malformed"


SOUND = Message(records=Records(heads=(proposal(),))).encode()
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=4,
)


def refused_or_harmless(payload):
    with contextlib.suppress(Refusal):
        found = Message.decode(payload).records
        for signed in found.heads if found else ():
            signed.verify(MANIFEST)
            assert signed.head == Message.decode(SOUND).records.heads[0].head


@settings(max_examples=300)
@given(st.integers(0, len(SOUND)), st.integers(0, 4), st.binary(max_size=4))
def test_damaged_bytes_never_pass_as_another_head(at, removed, inserted):
    refused_or_harmless(SOUND[:at] + inserted + SOUND[at + removed :])


@settings(max_examples=300)
@given(st.lists(st.integers(0, 20), max_size=8), VALUES)
def test_a_swapped_value_never_passes_as_another_head(path, value):
    def swap(node, path):
        if not path or not isinstance(node, dict | tuple) or not node:
            return value
        copy = dict(node) if isinstance(node, dict) else list(node)
        key = (list(node) if isinstance(node, dict) else range(len(node)))[path[0] % len(node)]
        copy[key] = swap(node[key], path[1:])
        return copy

    refused_or_harmless(msgpack.packb(swap(unpack(SOUND), [0, *path])))


def test_a_peers_words_cannot_drive_a_terminal():
    assert printable("a\x1b[2J\n\u202eb caf\u00e9") == "a\\x1b[2J\\n\\u202eb caf\u00e9"
    assert len(printable("\n" * 5000, 50)) == 50
