"""Which Python and which PyTorch an installation takes. pip is only asked, and installs nothing."""

import os
import subprocess
import sys

import pytest

from p2pd.learner.gpus.builds import BUILDS, build_for
from p2pd.learner.gpus.machine import GpuHost
from tests.harness import ROOT, program

# Stands in for `python -m venv` and `python -m pip`, and prints what pip is asked for.
VENV = """
import pathlib, sys
folder = pathlib.Path(sys.argv[1])
(folder / "lib/python{}.{}/site-packages".format(*sys.version_info)).mkdir(parents=True)
(folder / "bin").mkdir()
(folder / "bin/python").write_text('#!/bin/sh\\nshift 5\\necho "pip: $*"\\n[ "$1" != -c ] || cat "$2"\\n')
(folder / "bin/python").chmod(0o755)
"""


def install_on(folder, card=None, *options, **packages):
    """On an image with these packages, and this line from `nvidia-smi`."""
    (image := folder / "image").mkdir()
    (image / "venv.py").write_text(VENV)
    for name, version in packages.items():
        (info := image / f"{name}-{version}.dist-info").mkdir()
        needs = {"torch": "sympy==1.13.1", "transformers": "huggingface-hub<2"}[name]
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\nRequires-Dist: {needs}\n")
    (image / "torch.py").write_text("raise RuntimeError('The NVIDIA driver on your system is too old')")
    program(image / "nvidia-smi", f"echo '{card}'" if card else "exit 9")
    env = {"PATH": f"{image}:{os.environ['PATH']}", "PYTHONPATH": str(image)}
    command = [sys._base_executable, "-S", ROOT / "scripts/environment.py", *options, folder / "venv", "."]
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    (borrowed,) = folder.glob("venv/lib/*/site-packages/borrowed.pth")
    return done.stdout, borrowed.read_text() == f"{image}\n"


@pytest.mark.skipif(os.path.exists("/proc/driver/nvidia"), reason="this machine's own driver would be seen")  # noqa: PTH110
class TestInstalling:
    def test_an_images_own_torch_and_transformers_are_borrowed(self, tmp_path):
        said, borrows = install_on(tmp_path, torch="2.8.0+cu128", transformers="5.20.1")
        pins = dict(line.split("==") for line in said.splitlines() if "==" in line)
        assert (borrows, pins["torch"], pins["transformers"]) == (True, "2.8.0+cu128", "5.20.1")
        assert pins.keys() & {"sympy", "huggingface_hub", "libp2p"} == {"libp2p"}

    def test_a_transformers_that_is_too_old_is_not(self, tmp_path):
        said, borrows = install_on(tmp_path, torch="2.8.0", transformers="4.57.1")
        assert borrows
        assert "The transformers 4.57.1 that is here is not >=5" in said
        assert "\nhuggingface_hub==" in said

    @pytest.mark.parametrize(
        ("version", "options", "words"), [("2.4.1", [], "is not >=2"), ("2.8.0", ["--own"], "pip: -c")]
    )
    def test_nor_an_old_or_unwanted_torch(self, tmp_path, version, options, words):
        said, borrows = install_on(tmp_path, None, *options, torch=version)
        assert not borrows
        assert words in said
        assert f"torch=={BUILDS[0].version}" in said

    def test_an_older_driver_gets_a_build_that_suits_it(self, tmp_path):
        said, borrows = install_on(tmp_path, "535.104.05, 8.6", torch="2.13.0")
        assert not borrows
        assert "cannot run a kernel on the GPU" in said
        assert "pip: torch==2.13.0+cu126 --index-url" in said


@pytest.mark.parametrize(
    ("driver", "cards", "cuda"),
    [
        (None, [], (13, 0)),
        ("580.65", [(9, 0)], (13, 0)),
        ("580.65", [(8, 0), (7, 0)], (12, 6)),
        ("550.54", [(8, 9)], (12, 6)),
        ("570.86", [(12, 0)], (12, 9)),
        ("470.82", [], (11, 8)),
        ("440.33", [], None),
        ("470.82", [(3, 7)], None),
    ],
)
def test_the_build_for_a_driver_and_its_cards(driver, cards, cuda):
    build = build_for(GpuHost(driver=driver, capabilities=tuple(cards)))
    assert (build and build.cuda) == cuda


def test_the_first_build_is_the_locked_one():
    assert f"torch=={BUILDS[0].version}" in (ROOT / "requirements.lock").read_text().split()


def test_a_python_that_cannot_work_is_refused_or_passed_over(tmp_path):
    pretend = "import sys; sys.version_info = (3, 14, 0); exec(sys.argv[1])"
    script = f'[ "$1" = --version ] && echo Python 3.14.0 || exec {sys.executable} -c "{pretend}" "$2"'
    newer, command = program(tmp_path / "python", script), [ROOT / "scripts/prerequisites.sh", "build"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHON": str(newer)})
    assert (done.returncode, done.stdout) == (1, "")
    assert "is Python 3.14.0, and p2pd needs 3.11, 3.12 or 3.13" in done.stderr
    env = os.environ | {"PYTHON": "", "PREFERRED_PYTHON": f"{newer} {sys.executable}"}
    assert subprocess.run(command, capture_output=True, text=True, env=env).stdout == f"{sys.executable}\n"
