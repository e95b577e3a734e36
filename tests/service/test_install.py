"""deploy/install.sh under a staging root, and the units that it installs."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.harness import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd's tools")

UNITS = ("p2pd.service", "p2pd@.service")
# Stands in for scripts/environment.py, which takes half a minute for each release that it builds.
NO_PIP = """
import pathlib, runpy, sys
if "--build" not in sys.argv:
    venv, source = map(pathlib.Path, sys.argv[-2:])
    (venv / "bin").mkdir(parents=True)
    if "SystemExit" in (source / "setup.py").read_text():
        sys.exit(1)
    version = runpy.run_path(source / "p2pd/__init__.py")["__version__"]
    (venv / "bin/p2pd").write_text(f"#!/bin/sh\\necho p2pd {version}")
    (venv / "bin/python").write_text(f'#!/bin/sh\\necho "$@" >>{venv}/asked')
    for program in (venv / "bin").iterdir():
        program.chmod(0o755)
    (venv / "asked").write_text(sys.argv[1] + "\\n")
"""


def run(*command, code=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_units_are_hardened_alike_and_leave_the_gpu_visible():
    plain, template = ((ROOT / "deploy" / unit).read_text() for unit in UNITS)
    assert re.sub("[- ]%i", "", template) == plain
    hiding = "PrivateDevices|ProtectClock|DevicePolicy|DeviceAllow|ProcSubset|MemoryDenyWriteExecute"
    assert not re.search(f"^({hiding})=", plain, re.MULTILINE)
    verdict = run("systemd-analyze", "security", "--offline=true", ROOT / "deploy" / UNITS[0])
    assert float(re.search(r"exposure level for \S+ ([0-9.]+)", verdict)[1]) <= 3.0


@pytest.mark.slow
@pytest.mark.parametrize("builder", ["stand-in", pytest.param("pip", marks=pytest.mark.long)])
def test_install_again_upgrade_and_remove(tmp_path, builder):
    checkout, root = tmp_path / "checkout", tmp_path / "root"
    unneeded = shutil.ignore_patterns(".*", "build", "tests", "__pycache__", "*.egg-info")
    shutil.copytree(ROOT, checkout, ignore=unneeded)
    if builder == "stand-in":
        (checkout / "scripts/environment.py").write_text(NO_PIP)
    # The dependencies, which are gigabytes, are borrowed from this environment.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    borrowing = env | {"PYTHONPATH": sysconfig.get_path("purelib")}

    def install(*options, code=0):
        script = checkout / "deploy/install.sh"
        return run(
            script,
            "--root",
            root,
            *options,
            code=code,
            env=env | {"PIP_NO_DEPS": "1", "PYTHON": sys.executable},
        )

    def version():
        return run(root / "opt/p2pd/bin/p2pd", "--version", env=borrowing, cwd=tmp_path)

    (root / "etc").mkdir(parents=True)
    (root / "etc/group").write_text("video:x:44:\n")
    before = set(checkout.rglob("*"))
    assert "Installed" in install()
    assert set(checkout.rglob("*")) == before
    assert "up to date" in install()
    assert (root / "etc/sysusers.d/p2pd.conf").read_text().endswith("\nm p2pd video\n")
    for unit in UNITS:
        text = (root / "etc/systemd/system" / unit).read_text().replace("=/opt/", f"={root}/opt/")
        (tmp_path / unit).write_text(text)
    assert run("systemd-analyze", "verify", tmp_path / UNITS[0], tmp_path / "p2pd@second.service") == ""

    data = root / "var/lib/p2pd/ledger.sqlite"
    data.parent.mkdir(exist_ok=True)
    data.touch()
    source = checkout / "p2pd/__init__.py"
    source.write_text(re.sub(r'__version__ = ".*"', '__version__ = "99.0.0"', source.read_text()))
    first = version()
    (checkout / "setup.py").rename(tmp_path / "setup.py")
    (checkout / "setup.py").write_text("raise SystemExit('no compiler')")
    assert "Nothing was upgraded" in install(code=2)
    assert (version(), len(list((root / "opt/p2pd-releases").iterdir()))) == (first, 1)
    assert "no earlier release" in install("--rollback", code=2)
    (tmp_path / "setup.py").replace(checkout / "setup.py")
    install()
    assert version() == "p2pd 99.0.0\n"
    install("--rollback")
    assert version() == first
    assert "Installing" not in install()
    assert version() == "p2pd 99.0.0\n"

    if builder == "stand-in":
        assert "--with needs" in install("--with", "torch", code=2)
        assert "join TOKEN`" in install("--light", "--with", "mlflow", "--with", "tensorboard")
        asked = (root / "opt/p2pd/asked").read_text().splitlines()
        assert [line.split()[-1] for line in asked] == ["--light", "mlflow-skinny", "tensorboard"]
        assert "Installing p2pd into" in install("--light")

    install("--remove")
    left = {path for path in root.rglob("*") if not path.is_dir() and path.parent != root / "etc"}
    assert left == {data}
