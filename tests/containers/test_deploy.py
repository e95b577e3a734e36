"""The Dockerfiles, the compose file and the batch script, as far as they can be tried with no engine."""

import json
import re
import shutil
import signal
import subprocess

import pytest

from p2pd.learner.gpus.builds import BUILDS
from tests.containers.support import plain_environment
from tests.harness import PATIENCE_S, ROOT, program, until

BATCH_SCRIPT = ROOT / "deploy/p2pd.sbatch"


def test_the_trainers_image_has_the_tested_pytorch():
    (default,) = re.findall(r'^ARG TORCH="(.*)"', (ROOT / "deploy/Dockerfile").read_text(), re.MULTILINE)
    assert default.split() == BUILDS[0].pip_arguments


def test_an_image_gets_what_an_install_needs_and_nothing_that_a_user_left_beside_it():
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    let_in = {rule[1:] for rule in rules if rule.startswith("!")}
    for_the_service = re.search(r"'\*\.so' (.*)\) \|", (ROOT / "deploy/install.sh").read_text())[1].split()
    assert rules[0] == "*"
    assert let_in == {*for_the_service, "configs", "requirements.lock", "scripts"}


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_the_compose_file_is_valid_and_shows_no_token():
    command = ["docker-compose", "-f", ROOT / "deploy/compose.yaml", "--profile=*", "config", "--format=json"]
    text = subprocess.check_output(command, env=plain_environment(P2PD_TOKEN="hunter2"), text=True)
    assert "hunter2" not in text
    services = json.loads(text)["services"]
    assert set(services) == {"hub", "trainer"}
    for service in services.values():
        assert (ROOT / service["build"]["dockerfile"]).is_file()


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck_passes_the_batch_script():
    subprocess.run(["shellcheck", BATCH_SCRIPT], check=True)


@pytest.mark.parametrize(
    ("signals", "node_code", "code", "is_requeued"),
    [
        ([], 0, 0, False),
        ([], 2, 2, False),
        ([signal.SIGUSR1], 0, 0, True),
        ([signal.SIGUSR1], 1, 0, True),
        ([signal.SIGTERM], 0, 0, False),
        ([signal.SIGUSR1, signal.SIGTERM], 0, 0, False),
    ],
    ids=["finished", "misconfigured", "time limit", "slow stop", "cancelled", "cancelled while stopping"],
)
def test_the_batch_script_waits_for_its_node_and_requeues_only_at_the_time_limit(
    tmp_path, signals, node_code, code, is_requeued
):
    node = f"""trap 'echo >>asked' TERM; echo "$P2PD_HOME" >home
        until [ -e go ]; do sleep 0.05; done; exit {node_code}"""
    program(tmp_path / "p2pd", node)
    program(tmp_path / "scontrol", 'echo "$@" >requeued')
    (tmp_path / "asked").touch()
    env = plain_environment(
        SLURM_JOB_ID=7, SLURM_ARRAY_JOB_ID=7, SLURM_ARRAY_TASK_ID=3, P2PD_HOME="/homes/n/"
    )
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    with subprocess.Popen(["bash", BATCH_SCRIPT], cwd=tmp_path, env=env) as job:
        try:
            until((tmp_path / "home").exists, "the node")
            for count, number in enumerate(signals, 1):
                job.send_signal(number)
                until(lambda count=count: len((tmp_path / "asked").read_text()) >= count, "the node's signal")
            assert job.poll() is None
        finally:
            (tmp_path / "go").touch()
        assert job.wait(PATIENCE_S) == code
    assert (tmp_path / "home").read_text() == "/homes/n-3\n"
    assert [file.read_text() for file in tmp_path.glob("requeued")] == ["requeue 7_3\n"] * is_requeued
