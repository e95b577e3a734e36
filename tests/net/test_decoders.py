"""Tokens, addresses and frames: what they accept, and that nothing else gets past as a traceback."""

import textwrap
from contextlib import suppress

import base58
import pytest
from hypothesis import given
from hypothesis import strategies as st
from multiaddr import Multiaddr

from p2pd.core import invite_tokens
from p2pd.core.canonical import pack, unpack
from p2pd.core.config_reader import check_settings
from p2pd.core.errors import Refusal, UsageError
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from p2pd.core.manifest import Manifest, RunSettings
from p2pd.core.membership import Voucher
from p2pd.core.network import NetworkSettings, parse_address
from p2pd.net import frames
from p2pd.net.peers.admission import read_greeting

OWNER, NODE = Key(bytes(32)), Key(bytes(range(32)))
MANIFEST = Manifest(owner=OWNER.public, settings=RunSettings(name="test"))
PEER = f"/p2p/{NODE.public}"
TOKEN = Token.issue(
    OWNER, MANIFEST.id, [f"hub.example.org:1{PEER}", f"[::1]:2/p2p/{OWNER.public}"], "Zoë", 1 << 36
)
TEXT = TOKEN.text()
CREDENTIAL = TOKEN.enrol(NODE.public)
RECORD = frames.PeerRecord.sign(NODE, CREDENTIAL, "0" * 16, 1, ("/ip4/192.0.2.1/tcp/1",))
CHAIN = (Voucher.sign(CREDENTIAL, NODE, CREDENTIAL),)
HELLO = frames.Hello(
    purpose="control", credential=CREDENTIAL, vouchers=(CHAIN,), instance="0" * 16, has_manifest=True
)
WELCOME = frames.Welcome(manifest=MANIFEST, voucher=CHAIN)
PROBLEM = frames.Problem(reason="full", message="Full.")
RESULT = frames.DialBackResult(address=RECORD.addresses[0], problem=PROBLEM)
FRAMES = [
    (read_greeting, frames.Greeting(version=1, release="1", hello=HELLO, welcome=WELCOME)),
    (read_greeting, frames.Greeting(version=1, release="1", refusal=PROBLEM, peers=(RECORD,))),
    (frames.Note.decode, frames.Note(body=frames.Peers(records=(RECORD,)))),
    (frames.Note.decode, frames.Note(body=frames.Have(artifact="a" * 64, whole=False, chunks=(1, 2)))),
    (frames.Note.decode, frames.Note(body=frames.Get(artifact="a" * 64, chunk=3))),
    (frames.Note.decode, frames.Note(body=frames.OperatorNotice(problem=PROBLEM))),
    (frames.DialBackResults.decode, frames.DialBackResults(results=(RESULT,))),
    (frames.DialBack.decode, frames.DialBack(addresses=RECORD.addresses, ports=(1,))),
]

scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(1 << 63), (1 << 64) - 1)
    | st.floats()
    | st.text(max_size=60)
    | st.binary(max_size=70)
    | st.sampled_from([bytes(32), bytes(38), bytes(64), "a" * 64, "12D3Koo" + "z" * 45, "/ip4/0.0.0.0/tcp/0"])
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=4,
)


def mutated(draw, value):
    """The value with one part, at any depth, replaced."""
    if isinstance(value, dict | tuple) and value and draw(st.integers(0, 9)):
        copy = dict(value) if isinstance(value, dict) else list(value)
        where = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        copy[where] = mutated(draw, value[where])
        return copy
    return draw(values)


def spliced(draw, data, filler):
    start = draw(st.integers(0, len(data) - 1))
    return data[:start] + draw(filler) + data[start + draw(st.integers(0, 8)) :]


def sealed(body):
    return "p2pd1_" + base58.b58encode(body + invite_tokens._checksum(body, 1)).decode()


def test_a_token_round_trips_and_enrols():
    assert Token.parse(TEXT) == TOKEN
    assert (TOKEN.run, TOKEN.owner, TOKEN.grant.name) == (MANIFEST.id, OWNER.public, "Zoë")
    assert TOKEN.bootstrap == (f"/dns/hub.example.org/tcp/1{PEER}", f"/ip6/::1/tcp/2/p2p/{OWNER.public}")
    CREDENTIAL.check(MANIFEST.id, OWNER.public)
    assert len(Token.issue(OWNER, MANIFEST.id, [f"192.0.2.1:4710{PEER}"]).text()) < 350


@pytest.mark.parametrize(
    "pasted", [f"  {TEXT}\r\n", "\n    ".join(textwrap.wrap(TEXT, 72)), f'\ufeff"{TEXT}"', f"`{TEXT}`\u200b"]
)
def test_a_token_survives_being_pasted(pasted):
    assert Token.parse(pasted) == TOKEN


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not a p2pd token"),
        (TEXT[6:], "not a p2pd token"),
        (TEXT + "a" * 9000, "not a p2pd token"),
        (TEXT[:-1], "cut short"),
        ("p2pd1_", "cut short"),
        (TEXT[:50] + "é" + TEXT[51:], "characters"),
        (TEXT.replace("p2pd1", "p2pd3", 1), "format 3"),
        (TEXT.replace("p2pd1", "p2pd2", 1), "mistyped"),
        (Token(NODE.public, TOKEN.grant, (), TOKEN.grant_signature, TOKEN.invite_seed).text(), "not signed"),
    ],
    ids=range(9),
)
def test_a_damaged_token_is_named_and_not_echoed(text, words):
    with pytest.raises(UsageError, match=words) as caught:
        Token.parse(text)
    assert TEXT[20:30] not in str(caught.value)


def test_a_token_stays_out_of_reprs_and_of_errors_about_other_things():
    assert repr(TOKEN.invite_seed) not in repr(TOKEN)
    with pytest.raises(UsageError, match="a token") as caught:
        parse_address(TEXT, peer=True)
    assert TEXT[20:30] not in str(caught.value)


def test_an_expired_token_does_not_enrol():
    with pytest.raises(UsageError, match="expired at 2001-09-09 01:46 UTC"):
        Token.issue(OWNER, MANIFEST.id, expires_at=10**9).enrol(NODE.public)


@given(st.data())
def test_no_typo_gives_another_token(data):
    with suppress(UsageError):
        assert Token.parse(spliced(data.draw, TEXT, st.text(max_size=4))) == TOKEN


@given(st.data())
def test_no_body_under_a_right_checksum_gives_another_grant(data):
    body = pack(mutated(data.draw, unpack(base58.b58decode(TEXT[6:])[:-4])))
    with suppress(UsageError):
        token = Token.parse(sealed(body))
        assert (token.grant, token.owner) == (TOKEN.grant, TOKEN.owner)


@pytest.mark.slow
@pytest.mark.parametrize(("decode", "record"), FRAMES)
@given(data=st.data())
def test_a_frame_is_decoded_faithfully_or_refused(decode, record, data):
    assert decode(record.encode()) == record
    for damaged in (
        pack(mutated(data.draw, unpack(record.encode()))),
        spliced(data.draw, record.encode(), st.binary(max_size=6)),
    ):
        with suppress(Refusal):
            decoded = decode(damaged)
            assert decode(decoded.encode()) == decoded


@given(st.data())
def test_no_changed_peer_record_verifies(data):
    with suppress(Refusal):
        record = frames.PeerRecord.decode(pack(mutated(data.draw, unpack(RECORD.encode()))))
        record.verify(MANIFEST.id, OWNER.public)
        assert record == RECORD


@pytest.mark.parametrize(
    "data", [b"\x91" * 5000, b"\xdd\xff\xff\xff\xff", b"\x81\x90\x00", b"\xd6\xff\0\0\0\0", b""]
)
def test_depth_length_and_odd_types_are_refused(data):
    for decode in (read_greeting, frames.Note.decode):
        with pytest.raises(Refusal):
            decode(data)


def test_the_deepest_value_that_msgpack_reads_is_refused_wherever_it_stands():
    deep = b"\x91" * 1015 + b"\0"
    for decode, record in FRAMES:
        for version in (1, 2):
            fields = unpack(record.encode()) | ({"version": version} if decode is read_greeting else {})
            for name in fields:
                with pytest.raises(Refusal):
                    decode(pack(fields | {name: "HERE"}).replace(pack("HERE"), deep))
    fields = unpack(base58.b58decode(TEXT[6:])[:-4])
    for index in range(len(fields)):
        body = pack([*fields[:index], "HERE", *fields[index + 1 :]]).replace(pack("HERE"), deep)
        with pytest.raises(UsageError, match="malformed"):
            Token.parse(sealed(body))


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("192.0.2.1:80", "/ip4/192.0.2.1/tcp/80"),
        (" Hub.Example.ORG. ", "/dns/hub.example.org/tcp/4710"),
        ("[2001:DB8:0::1]:80", "/ip6/2001:db8::1/tcp/80"),
        ("/dns6/hub/tcp/080/", "/dns6/hub/tcp/80"),
        ("/ip4/0.0.0.0/tcp/0", "/ip4/0.0.0.0/tcp/0"),
        (f"hub:1{PEER}", "/dns/hub/tcp/1"),
    ],
)
def test_addresses_become_multiaddrs(text, canonical):
    assert parse_address(text, peer=False) == canonical == str(Multiaddr(canonical))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("hub:1", "lacks the /p2p/ID"),
        (f"hub:1{PEER[:-1]}", "whole peer id"),
        (f"hub:65536{PEER}", "port"),
        (f"hub:{PEER}", "port"),
        (f"hub:0{PEER}", "port 0"),
        (f"0.0.0.0:1{PEER}", "wildcard"),
        (f"300.1.1.1:1{PEER}", "IPv4"),
        (f"::1:4710{PEER}", "brackets"),
        (f"[fe80::1%eth0]:1{PEER}", "zone"),
        (f"/ip4/192.0.2.1/udp/1/quic-v1{PEER}", "TCP"),
        (f"http://hub:1{PEER}", "ws:// or wss://"),
        (f"h\x1bub:1{PEER}", "valid name"),
    ],
)
def test_a_bad_address_names_its_fault_and_gives_an_example(text, words):
    with pytest.raises(UsageError, match=words) as caught:
        parse_address(text, peer=True)
    assert "example.org:4710/p2p/" in caught.value.remedy
    assert str(caught.value).isprintable()


@given(st.data(), st.sampled_from([*TOKEN.bootstrap, f"[::1]:1{PEER}", "192.0.2.1:80"]), st.booleans())
def test_parsing_an_address_twice_changes_nothing(data, text, peer):
    with suppress(UsageError):
        canonical = parse_address(spliced(data.draw, text, st.text(max_size=4)), peer=peer)
        assert parse_address(canonical, peer=peer) == canonical


@pytest.mark.parametrize(
    ("text", "rate"), [("20Mbit/s", 2_500_000), ("20 Mbps", 2_500_000), ("1MiB/s", 1 << 20), (50_000, 50_000)]
)
def test_caps_are_written_in_bits_or_bytes(text, rate):
    assert check_settings({"upload_limit": text}, NetworkSettings, "node.toml").upload_limit == rate


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"upload_limit": "20"}, "20Mbit/s"),
        ({"download_limit": 20}, "lowest cap"),
        ({"announce": ["0.0.0.0:4710"]}, "outside address"),
        ({"bootstrap": ["hub:1"]}, "/p2p/ID"),
        ({"listen": ["hub:x"]}, "port"),
    ],
)
def test_a_bad_setting_is_named(table, words):
    with pytest.raises(UsageError, match=f"{next(iter(table))}.*{words}"):
        check_settings(table, NetworkSettings, "node.toml")
