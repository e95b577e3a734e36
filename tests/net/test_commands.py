"""`invite`, `invites`, `revoke`, `doctor` and `ping`, as users type them."""

import json
import shutil
import socket

import pytest

from p2pd.core.home import Home
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from tests.harness import until

pytestmark = pytest.mark.slow


def refused(node, *arguments, code=2, **options):
    done = node.cli(*arguments, check=False, **options)
    assert (done.returncode, done.stdout) == (code, ""), done
    assert done.stderr.count("error:") == 1
    return done.stderr


def invites(node):
    return {each["name"]: each for each in json.loads(node.cli("invites", "--json").stdout)}


def failures(node):
    done = node.cli("doctor", "--json", check=False)
    found = {each["reason"]: each for each in json.loads(done.stdout)["checks"] if each["outcome"] == "fail"}
    assert done.returncode == bool(found)
    assert all(each["remedy"] for each in found.values())
    return found


def test_invites_are_named_listed_and_revoked_with_the_daemon_down(cluster):
    owner = cluster.found("--listen", "127.0.0.1:4710")
    done = owner.cli("invite", "--name", "Zoë's\x1b[2J laptop", "--expires", "2h")
    assert len(done.stdout.split()) == 1
    assert "only loopback addresses" in done.stderr
    tokens = [owner.cli("invite", "--name", "lab").stdout for _ in range(2)]

    listed = invites(owner)["Zoë's\x1b[2J laptop"]
    assert listed["expires_at"] - listed["issued_at"] == pytest.approx(7200, abs=60)
    assert "could mean several" in refused(owner, "revoke", "lab")
    assert "Revoked invite lab" in owner.cli("revoke", "-", input=tokens[0]).stdout
    assert "Revoked invite lab" in owner.cli("revoke", "lab").stdout
    assert "revoked already" in owner.cli("revoke", tokens[1].strip()).stdout
    table = owner.cli("invites").stdout
    assert (table.count("revoked"), table.count("open"), "\x1b" in table) == (2, 2, False)

    assert "this very node" in refused(owner, "revoke", owner.peer_id)
    assert "knows no invite or peer" in refused(owner, "revoke", "nobody")
    assert "such as 30m, 12h or 7d" in refused(owner, "invite", "--expires", "7")


def test_the_owners_key_works_from_another_place_and_another_node(cluster, tmp_path):
    owner = cluster.found().start()
    owner.learn()
    deputy, guest = cluster.grow(2)
    deputy.wait_round(0)
    key = shutil.move(owner.home / "owner.key", tmp_path / "usb-stick.key")

    assert "--owner-key" in refused(owner, "invite")
    assert "not this run's owner key" in refused(owner, "invite", "--owner-key", owner.home / "node.key")
    assert Token.parse(deputy.cli("invite", "--owner-key", key).stdout).run == owner.status()["run"]
    until(lambda: guest.peer_id in deputy.cli("invites", "--json").stdout, "the guest to be listed")
    done = deputy.cli("revoke", guest.peer_id[-8:], "--owner-key", key)

    assert "it can join again as a new node" in done.stderr
    guest.wait(lambda status: status["peers"] == 0 and "revoked" in str(status["warnings"]), "the revocation")
    owner.wait(lambda _: owner.events("amended"), "the revocation")
    assert {"peer_id": guest.peer_id, "revoked": True} in invites(owner)[None]["members"]


def test_ping_a_copied_home_and_no_secret_in_any_log(cluster):
    owner = cluster.found()
    owner.configure(log_level="debug")
    token = owner.start().cli("invite").stdout.strip()
    node, copy = cluster.join(token=token), cluster.node("copy")
    node.configure(log_level="debug", upload_limit="8Mbit/s")
    shutil.copytree(node.home, copy.home)
    assert "is not running" in refused(node, "ping", owner.peer_id, code=3)
    node.start().wait(lambda status: status["peers"] == 1)

    report = json.loads(node.cli("ping", owner.peer_id[-8:], "--count", 3, "--json").stdout)
    assert (report["peer_id"], len(report["rtts_s"])) == (owner.peer_id, 3)
    assert 0 < report["upload_bytes_per_s"] < 1.1e6
    assert "5 of 5 answered" in owner.cli("ping", node.peer_id).stdout
    assert owner.peer_id in node.cli("ping", "owner", "--count", 1).stdout
    assert [each.peers()[0]["inbound"] for each in (owner, node)] in ([True, False], [False, True])
    assert owner.peer_id[-8:] in refused(node, "ping", Key.generate().public, code=1)
    assert "own id" in refused(node, "ping", node.peer_id)

    copy.start()
    for each in (owner, node, copy):
        each.wait(lambda status: "a home was copied" in str(status["warnings"]), "the explanation")

    homes = Home(owner.home), Home(node.home)
    seeds = [Key.load(file).seed for file in (homes[0].owner_key_file, *(h.node_key_file for h in homes))]
    seeds.append(Token.parse(token).invite_seed)
    shown = owner.log() + node.log() + copy.log() + node.cli("doctor", check=False).stdout
    for secret in (token[10:40], *(form for seed in seeds for form in (seed.hex(), repr(seed)[2:-1]))):
        assert secret not in shown
    for home in homes:
        files = [file.read_bytes() for file in home.path.rglob("*") if file.is_file()]
        assert not any(token.encode() in data or seeds[-1] in data for data in files)


def test_a_busy_port_and_a_damaged_token_each_get_one_message(cluster):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        owner = cluster.found("--listen", f"127.0.0.1:{port}")
        message = refused(owner, "run")
        assert message.startswith(f"error: Port {port} is already in use")
        assert "`listen` in node.toml" in message
        assert failures(owner).keys() == {"port_busy"}

    token, node = owner.cli("invite").stdout.strip(), cluster.node()
    message = refused(node, "join", token[:-5])
    assert "cut short or mistyped" in message
    assert token[10:30] not in message
    assert not node.home.exists()


def test_doctor_names_each_fault_of_the_machine(cluster, tmp_path):
    (data := tmp_path / "corpus.txt").write_text("Some words.\n")
    node = cluster.found("--data", data, "--devices", "cuda:99", model={"source": "tiny"})
    data.unlink()
    (node.home / "node.key").chmod(0o644)
    (node.home / "owner.key").unlink()
    with socket.socket() as closed:  # bound, and not listening
        closed.bind(("127.0.0.1", 0))
        node.configure(bootstrap=[f"127.0.0.1:{closed.getsockname()[1]}/p2p/{Key.generate().public}"])
        found = failures(node)

    assert found.keys() == {"permissions", "not_the_owner", "bad_data", "bad_devices", "port_closed"}
    assert "chmod 600" in found["permissions"]["remedy"]
    (node.home / "node.toml").write_text('upload_limt = "1Mbit/s"')
    assert "upload_limit" in failures(node)["unknown_setting"]["remedy"]
