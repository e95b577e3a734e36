"""What any release stored, printed or sent still works. `record.py` writes a release's folder."""

import json
import shutil
from pathlib import Path

import pytest

import p2pd
from p2pd.core.home import Home
from p2pd.rounds.messages import Message
from p2pd.store.store import Store
from tests.harness import finish

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/token.txt"))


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


@pytest.mark.slow
def test_its_home_opens_whole_and_its_token_joins_the_run(cluster, owner, release):
    then = read(release, "reports")
    assert json.loads(owner.cli("verify", "--json").stdout)["recomputed"] >= 2
    assert "stolen" in owner.cli("invites").stdout
    joiner = cluster.join(token=(release / "token.txt").read_text().strip())
    joiner.configure(bootstrap=owner.start().status()["addresses"])
    nodes = [owner, joiner.start()]

    assert finish(nodes)["artifact"] == then["status"]["artifact"]
    now = {verb: json.loads(owner.cli(verb, "--json").stdout) for verb in then}
    assert fields(then) <= fields(now)
    for old, new in zip(then["heads"], now["heads"], strict=True):
        assert all(old[name] == new[name] for name in ("head", "artifact", "work", "adopted_at", "pinned"))

    owner.cli("amend", "--count", "5")
    for node in nodes:
        node.wait(lambda status: status["count"] == 5, "the amendment")
        node.learn("--size", 64)
    assert finish(nodes)["round"] == 5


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
