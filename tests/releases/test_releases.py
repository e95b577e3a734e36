"""What any release stored, printed or sent still works. `record.py` writes a release's folder."""

import json
import shutil
from pathlib import Path

import pytest

import p2pd
from p2pd.core.home import Home
from p2pd.core.invite_tokens import Token
from p2pd.core.recipe import Recipe
from p2pd.daemon.runs.envelopes import RunEnvelope
from p2pd.rounds.messages import Message
from p2pd.store.merging import Merger
from p2pd.store.store import Store
from tests.harness import ROOT, finish

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/token.txt"))
# Release 0.1.0 had one run, and no joins or stripes. tests/mixed_releases reads its vectors from git.
later_releases = pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.name)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def owner(cluster, release):
    node = cluster.node()
    shutil.copytree(release / "home", node.home)
    for key in node.home.glob("*.key"):
        key.chmod(0o600)  # git keeps no modes
    return node


def read(release, name):
    return json.loads((release / f"{name}.json").read_text())


def fields(report, prefix=""):
    """Every field's path, through lists and objects."""
    if isinstance(report, list):
        return {path for item in report for path in fields(item, prefix)}
    if isinstance(report, dict):
        return {
            path
            for name, value in report.items()
            for path in (prefix + name, *fields(value, f"{prefix}{name}."))
        }
    return set()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def changed_vectors(folder):
    """Those that today's files lack. Other tests check the code against today's."""
    files = sorted(folder.glob("*.json"))
    assert files
    for file in files:
        then, now = (json.loads(each.read_text()) for each in (file, ROOT / "protocols/vectors" / file.name))
        for part, cases in then.items():
            if isinstance(cases, list):
                lasting = (case for case in cases if case.get("name") != "a later format")
                yield from ((file.name, case) for case in lasting if case not in now[part])
            elif cases != now[part]:
                yield file.name, part


def test_this_release_is_recorded():
    assert p2pd.__version__ in [path.name for path in RELEASES]


def test_its_messages_keep_their_bytes_and_signatures(owner, release):
    with Store(Home(owner.home)) as store:
        manifest = store.ledger.manifest()
    sent = {name: bytes.fromhex(text) for name, text in read(release, "messages").items()}
    assert {name: Message.decode(data).encode() for name, data in sent.items()} == sent
    records = Message.decode(sent["records"]).records
    for signed in (records.genesis, *records.amendments, *records.heads, *records.candidates):
        signed.verify(manifest)
    assert records.heads[0].head.id == read(release, "reports")["status"]["head"]


@later_releases
def test_its_tokens_payloads_and_vectors_keep_their_bytes(release):
    for text in read(release, "tokens").values():
        assert Token.parse(text).text() == text
    for field, text in read(release, "payloads").items():
        data = bytes.fromhex(text)
        if field.startswith("Message."):
            assert Message.decode(data).encode() == data, field
        else:
            assert RunEnvelope.opened(data).sealed() == data, field
    assert list(changed_vectors(release / "vectors")) == []


@later_releases
def test_its_earlier_run_is_kept_and_its_joined_and_striped_heads_merge_to_the_same_bytes(owner, release):
    then = read(release, "reports")
    with Store(Home(owner.home)) as store:
        striped, joined = store.ledger.ancestry(then["status"]["head"], 2)
        assert striped.head.stripes and joined.head.joins
        merger = Merger(store.artifacts, store.ledger)
        for signed in (striped, joined):
            parent = store.ledger.head(signed.head.parent).head
            assert merger.compute(Recipe.of(signed, parent)) == signed.head.artifacts
    with Store(Home(owner.home).at_run("1")) as store:
        for head in then["heads --run 1"]:
            assert store.find_head(str(head["round"])).head.id == head["head"]
            if head["pinned"] or head is then["heads --run 1"][-1]:
                assert store.head_files(head["head"]).signed.head.weights.id == head["artifact"]


@pytest.mark.slow
def test_its_home_opens_whole_and_its_token_joins_the_run(cluster, owner, release):
    then = read(release, "reports")
    assert json.loads(owner.cli("verify", "--json").stdout)["recomputed"] >= 2
    assert "stolen" in owner.cli("invites").stdout
    joiner = cluster.join(token=(release / "token.txt").read_text().strip())
    joiner.configure(bootstrap=owner.start().status()["addresses"])
    nodes = [owner, joiner.start()]

    assert finish(nodes)["artifact"] == then["status"]["artifact"]
    now = {words: json.loads(owner.cli(*words.split(), "--json").stdout) for words in then}
    assert fields(then) <= fields(now)
    for old, new in zip(then["heads"], now["heads"], strict=True):
        assert all(old[name] == new[name] for name in ("head", "artifact", "work", "adopted_at", "pinned"))

    count = then["status"]["round"] + 2
    owner.cli("amend", "--count", count, "--min-peers", 2)
    for node in nodes:
        node.wait(lambda status: status["count"] == count, "the amendment")
        node.learn("--size", 64)
    assert finish(nodes)["round"] == count


@pytest.mark.parametrize(
    ("file", "old", "new", "verb"),
    [
        ("identity.json", '"version": 1,', '"version": 2, "novelty": 1,', "verify"),
        ("identity.json", '"version": 1,', '"version": 2,', "run"),
        ("node.toml", "version = 1", "version = 2\nnovelty = 1", "run"),
    ],
)
def test_a_home_from_a_newer_release_is_refused_untouched(owner, file, old, new, verb):
    (owner.home / file).write_text((owner.home / file).read_text().replace(old, new, 1))
    before = contents(owner.home)
    done = owner.cli(verb, check=False)
    assert (done.returncode, "has format 2" in done.stderr, "Upgrade p2pd" in done.stderr) == (2, True, True)
    assert contents(owner.home) == before


def test_a_lost_ledger_is_not_made_anew(owner):
    (owner.home / "ledger.sqlite").unlink()
    before = contents(owner.home)
    assert "ledger.sqlite is missing" in owner.cli("run", check=False).stderr
    assert contents(owner.home) == before
