"""A node without torch or transformers."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from p2pd.core.training_packages import TRAINING_PACKAGES, is_for_training
from p2pd.light import light_requirements
from tests.harness import LOOPBACK, PATIENCE_S, ROOT, environment, finish
from tests.texts import write_text

REQUIRED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
WITHOUT = f"import sys; sys.modules.update(dict.fromkeys({TRAINING_PACKAGES})); "


def test_a_plain_install_has_all_that_a_light_one_leaves_out():
    kept = light_requirements([*REQUIRED, 'wandb>=0.32; extra == "wandb"'])
    assert set(kept) < set(REQUIRED)
    assert len(REQUIRED) - len(kept) == len(TRAINING_PACKAGES)


@pytest.mark.slow
def test_the_daemon_and_the_commands_import_none_of_it_and_status_imports_little():
    code = (
        "import sys; from p2pd.cli.main import make_app; make_app('status'); print(*sys.modules);"
        "make_app(); import p2pd.daemon.main, p2pd.cli.reports.html_report; print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stderr
    for_status, for_all = (set(line.split()) for line in done.stdout.splitlines())
    assert list(filter(is_for_training, for_all)) == []
    assert {"p2pd.cli.chat", "p2pd.store.store", "numpy", "trio"} <= for_all - for_status


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["init {configs}/tiny.toml --data {text}", "data {text} --model tiny"])
def test_asking_it_to_train_names_the_command_that_adds_the_rest(tmp_path, arguments):
    words = arguments.format(configs=ROOT / "configs", text=write_text(tmp_path / "a.txt")).split()
    command = [sys.executable, "-c", WITHOUT + "from p2pd.cli.main import main; main()", *words]
    env = environment() | {"P2PD_HOME": str(tmp_path / "home")}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert (done.returncode, "Add the rest with `" in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "home").exists()


@pytest.mark.slow
@pytest.mark.long
def test_a_light_install_from_a_wheel_relays_a_run(cluster, tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "tests", "build", "*.so", "*.egg-info"))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    shutil.rmtree(source)
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", "--no-deps", *tmp_path.glob("*.whl"))
    run(venv / "bin/python", "-m", "p2pd.light", "-c", ROOT / "requirements.lock")
    size_mb = int(run("du", "-s", "--apparent-size", "--block-size=1MB", venv).split()[0])
    print(f"the light environment takes {size_mb} MB")
    assert size_mb < 260
    assert not any(is_for_training(path.name) for path in venv.glob("lib/*/site-packages/*"))

    owner = cluster.found(rounds={"window": "1s", "count": 3, "min_peers": 2})
    owner.configure(listen=[])
    token, hub, light = owner.cli("invite").stdout.strip(), cluster.node("hub"), venv / "bin/p2pd"
    run(light, "join", token, "--listen", LOOPBACK, "--home", hub.home)
    with hub.log_file.open("wb") as log:
        hub.daemon = subprocess.Popen([light, "run", "--home", hub.home], stderr=log, env=env, cwd=tmp_path)
    hub.children.append(hub.daemon)
    addresses = hub.wait_until_up().status()["addresses"]
    trainers = [owner, cluster.join(token=token)]
    for node in trainers:
        node.configure(listen=[], bootstrap=addresses)
        node.start().learn()
    assert finish([hub, *trainers])["round"] == 3
    for node in trainers:  # they reach each other only through the hub
        assert [peer["peer_id"] for peer in node.peers() if peer["route"] == "direct"] == [hub.peer_id]
    for words in (["status"], ["peers"], ["heads"], ["verify"], ["report", "run.html"]):
        run(light, *words, "--home", hub.home)

    hub.stop()
    hub.configure(data=write_text(tmp_path / "a.txt"))
    command = [light, "run", "--home", hub.home]
    refused = subprocess.run(command, capture_output=True, text=True, env=env, timeout=PATIENCE_S)
    assert refused.returncode == 2
    assert f"`{venv}/bin/python" in refused.stderr  # or python3.11, as pip wrote it into the command
    assert " -m pip install p2pd-train`" in refused.stderr
    rest = run(venv / "bin/pip", "install", "--dry-run", "-c", ROOT / "requirements.lock", "p2pd-train")
    assert {"torch", "transformers"} <= {each.partition("-")[0] for each in rest.splitlines()[-1].split()}
