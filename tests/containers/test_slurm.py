"""deploy/p2pd.sbatch under a real Slurm, in namespaces of the test's own, with the home on FUSE.

The window is an hour, so every cut is one that a stop has brought about.
"""

import shlex
import shutil
import subprocess
import sys

import pytest

from tests.containers.support import (
    OWN_PROCESSES,
    SCRIPTED,
    children,
    holds_secret,
    mounted,
    need_namespaces,
    plain_environment,
)
from tests.harness import PATIENCE_S, ROOT, Node, program, until

pytestmark = pytest.mark.long

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
AuthInfo=cred_expire=5
CredType=cred/none
MpiDefault=none
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000
PartitionName=all Nodes=ALL Default=YES
"""
# Slurm resolves no address on a machine that has only the loopback one.
BOOT = """
hostname localhost && ip link set lo up
ip link add name one type veth peer name two && ip address add 192.0.2.1/24 dev one
slurmctld -D & slurmd -D & wait
"""


class Slurm:
    def __init__(self, folder, pid):
        self.folder = folder
        self.prefix = ("nsenter", f"--target={pid}", "--net", "--uts")

    def run(self, *command, check=True, **variables):
        env = plain_environment(SLURM_CONF=self.folder / "slurm.conf", **variables)
        env["PATH"] = f"{self.folder}:{env['PATH']}"
        options = {"env": env, "cwd": self.folder, "timeout": PATIENCE_S, "check": check}
        return subprocess.run(
            [*self.prefix, *map(str, command)], stdout=subprocess.PIPE, text=True, **options
        )

    def is_ready(self):
        return "idle " in self.run("sinfo", check=False).stdout

    def submit(self, node, **variables):
        # This cluster has no GPU to ask for.
        script = (ROOT / "deploy/p2pd.sbatch").read_text().replace("#SBATCH --gpus-per-node=1\n", "")
        (self.folder / "job").write_text(script)
        command = ("sbatch", "--parsable", f"--output={node.log_file}", "job")
        return self.run(*command, P2PD_HOME=node.home, **variables).stdout.strip()

    def state(self, job):
        return self.run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").stdout.strip()


@pytest.fixture
def slurm(tmp_path):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "ip"))):
        pytest.skip("needs iproute2, slurmctld, slurmd and slurm-client")
    need_namespaces()
    folder = tmp_path / "slurm"
    (folder / "spool").mkdir(parents=True)
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder))
    program(folder / "p2pd", f'exec {sys.executable} -m p2pd "$@"')
    command = [*OWN_PROCESSES, "--net", "--uts", "sh", "-c", BOOT]
    with (
        mounted(tmp_path / "server", tmp_path / "shared"),
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command, env=plain_environment(SLURM_CONF=folder / "slurm.conf"), stderr=log
        ) as machine,
    ):
        try:
            until(lambda: children(machine.pid), "the namespaces")
            made = Slurm(folder, machine.pid)
            until(lambda: machine.poll() is not None or made.is_ready(), "Slurm")
            assert machine.poll() is None, (folder / "log").read_text()
            yield made
        finally:
            machine.kill()


def swarm(cluster, slurm, **tables):
    """The owner, which only stores, and the node that is to be the job."""
    owner = cluster.found(prefix=slurm.prefix, rounds={"window": "1h"}, **tables).start()
    (slurm.folder / "token").write_text(owner.cli("invite").stdout)
    node = Node(cluster.folder / "shared/node")
    node.log_file = cluster.folder / "job.log"
    cluster.nodes.append(node)
    return owner, node


def wait_for_steps(node, start):
    until(lambda: len(node.events("learner attached")) == start, f"start {start}")
    return until(lambda: (status := node.status()) and status["learner"]["steps"] and status, "a step")


def assert_published(node, starts):
    """A stop that has not handed its cut to the owner says so."""
    for event in ("cut", "stopped"):
        assert len(node.events(event)) == starts, node.log()
    assert node.events("leaving without handing over the last work") == node.events("learner failed") == []


def test_a_job_that_is_requeued_or_cancelled_publishes_the_built_in_learners_work(slurm, cluster):
    (slurm.folder / "text.txt").write_text("All work and no play makes a dull day. " * 200)
    _, node = swarm(cluster, slurm, model={"source": "tiny"}, train={"batch_size": 1, "sequence_length": 16})
    job = slurm.submit(node, P2PD_TOKEN_FILE="token", P2PD_DATA="text.txt", P2PD_DEVICES="cpu")
    first = wait_for_steps(node, 1)
    slurm.run("scontrol", "requeue", job)
    second = wait_for_steps(node, 2)
    assert_published(node, 1)
    assert (second["peer_id"], second["work"]["lost"]) == (first["peer_id"], 0)
    assert second["work"]["cut"] >= first["learner"]["work"]
    slurm.run("scancel", job)
    until(lambda: slurm.state(job) == "CANCELLED", "the job's end")
    assert_published(node, 2)
    token = slurm.folder / "token"
    assert holds_secret(cluster.folder, token.read_text().strip()) == [token]


def test_a_job_outlives_its_time_limit_and_ends_with_the_run(slurm, cluster):
    owner, node = swarm(cluster, slurm)
    owner.learn("--rounds", 0).wait(PATIENCE_S)  # it makes the genesis
    job = slurm.submit(node, P2PD_TOKEN_FILE="token", P2PD_SCRIPT=shlex.join(SCRIPTED))
    first = wait_for_steps(node, 1)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    until(lambda: "queues again" in node.log(), "the time limit")
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    assert wait_for_steps(node, 2)["peer_id"] == first["peer_id"]
    assert_published(node, 1)

    owner.cli("amend", "--window", "0.5s", "--count", 3)
    until(lambda: slurm.state(job) == "COMPLETED", "the job's end")
    merged = [candidate["work"] for head in owner.heads() for candidate in head["candidates"]]
    assert node.events("cut")[0]["work"] in merged
    assert owner.status()["state"] == "finished"
