"""The published vectors, checked against p2pd, and against protocols/wire.md in bare libraries."""

import json
from pathlib import Path

import base58
import msgpack
import pytest
from blake3 import blake3
from libp2p.pubsub.pb.rpc_pb2 import Message
from libp2p.pubsub.validators import signature_validator
from libp2p.utils.varint import encode_varint_prefixed
from nacl.signing import SigningKey

from p2pd.core.errors import UsageError
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from p2pd.core.membership import Voucher
from p2pd.net import frames
from p2pd.net.gossip import Gossip

VECTORS = Path(__file__).parents[2] / "protocols/vectors"
TOKENS, WIRE = (json.loads((VECTORS / name).read_text("utf-8")) for name in ("tokens.json", "wire.json"))
SEEDS = {name: bytes.fromhex(seed) for name, seed in TOKENS["seeds"].items()}
FRAMES = {case["name"]: case["value"] for case in WIRE["frames"]}


def cases(listed):
    return pytest.mark.parametrize("case", listed, ids=[case["name"] for case in listed])


def canonical(value):
    return msgpack.packb(json.loads(json.dumps(value, sort_keys=True)))


def digest(domain, value):
    return blake3(f"p2pd/1/{domain}\0".encode() + canonical(value)).digest()


def sign(who, domain, value):
    return SigningKey(SEEDS[who]).sign(digest(domain, value)).signature.hex()


def test_peer_ids():
    for name, seed in SEEDS.items():
        spelled = base58.b58encode(bytes.fromhex("002408011220") + bytes(SigningKey(seed).verify_key))
        assert spelled.decode() == TOKENS["peer_ids"][name] == Key(seed).public


@cases(TOKENS["cases"])
def test_a_token_is_read_written_and_enrolled_as_published(case):
    token = Token.parse(case["token"])
    assert (token.text(), token.grant.id) == (case["token"], case["grant_id"])
    assert list(token.bootstrap) == case["bootstrap"]
    assert token.enrol(TOKENS["peer_ids"]["node"]).model_dump(exclude_none=True) == case["credential"]


@cases(TOKENS["cases"])
def test_a_token_is_what_the_specification_says(case):
    data, grant, credential = base58.b58decode(case["token"][6:]), case["grant"], case["credential"]
    assert data[-4:] == blake3(f"p2pd/{case['token'][4]}/token\0".encode() + data[:-4]).digest()[:4]
    assert msgpack.unpackb(data[:-4])[:6] == [
        bytes.fromhex(grant["run"]),
        base58.b58decode(TOKENS["peer_ids"]["owner"]),
        SEEDS["invite"],
        bytes.fromhex(sign("owner", "grant", grant)),
        grant.get("name"),
        grant.get("expires_at"),
    ]
    assert digest("grant", grant).hex() == case["grant_id"]
    assert credential["signature"] == sign("invite", "credential", [case["grant_id"], credential["peer_id"]])


@cases(TOKENS["refused"])
def test_a_refused_token(case):
    with pytest.raises(UsageError) as caught:
        Token.parse(case["token"])
    assert caught.value.reason == case["reason"]


@cases(WIRE["frames"])
def test_a_frame(case):
    body = canonical(case["value"])
    assert encode_varint_prefixed(body).hex() == case["frame"]
    assert getattr(frames, case["record"]).decode(body).encode() == body


def test_the_signatures_of_a_peer_record_and_a_voucher():
    (record,), (voucher,) = (
        FRAMES["peers"]["body"]["records"],
        FRAMES["welcome with a voucher"]["welcome"]["voucher"],
    )
    grant_id, ids = TOKENS["cases"][0]["grant_id"], TOKENS["peer_ids"]
    signed = [grant_id, record["instance"], record["sequence"], record["addresses"]]
    assert record["signature"] == sign("node", "peer", signed)
    assert voucher["signature"] == sign("node", "voucher", [grant_id, ids["node"]])
    decoded = frames.PeerRecord.decode(canonical(record))
    decoded.verify(decoded.credential.grant.run, ids["owner"])
    assert Voucher.sign(decoded.credential, Key(SEEDS["node"]), decoded.credential).encode() == canonical(
        voucher
    )


def test_the_signature_of_a_route_record():
    (record,) = FRAMES["routes"]["records"]
    fields = [record[name] for name in ("instance", "sequence", "revision", "addresses", "relays")]
    assert record["signature"] == sign("node", "routes", [TOKENS["cases"][0]["grant_id"], *fields])
    decoded = frames.RouteRecord.decode(canonical(record))
    decoded.verify(decoded.credential.grant.run, TOKENS["peer_ids"]["owner"])
    beside = frames.PeerRecord.decode(canonical(FRAMES["peers"]["body"]["records"][0]))
    written = frames.RouteRecord.sign(
        Key(SEEDS["node"]), beside, decoded.revision, decoded.addresses, decoded.relays
    )
    assert written == decoded


async def test_gossip(monkeypatch):
    case = WIRE["gossip"]
    monkeypatch.setattr("secrets.randbits", lambda _: case["number"] - 1)
    gossip = Gossip(Key(SEEDS["node"]), case["run"], lambda *_: True)
    assert gossip.signed(bytes.fromhex(case["payload"])).SerializeToString().hex() == case["message"]
    assert signature_validator(Message.FromString(bytes.fromhex(case["message"])))
