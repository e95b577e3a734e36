"""Makes a virtual environment with p2pd in it, and a PyTorch that suits this machine.

A rented image often has a PyTorch that fits its driver. If p2pd works with that one, it is borrowed, and so
is the image's transformers. All else has the versions in requirements.lock.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
sys.dont_write_bytecode = True  # root must leave nothing in somebody's checkout

from p2pd.learner.gpus.builds import BUILDS, Build, build_for  # noqa: E402
from p2pd.learner.gpus.machine import GpuHost, survey  # noqa: E402

_KERNEL = "import torch; assert float((torch.ones(8, 8).cuda() @ torch.ones(8, 8).cuda()).sum()) == 512"


def borrowable(venv: Path, machine: GpuHost) -> dict[str, metadata.Distribution]:
    """What the Python that runs this has outside `venv`, and p2pd can use."""
    found = {}
    for name in ("torch", "transformers"):
        package = next(metadata.distributions(name=name), None)
        if package is None or _folder_of(package).is_relative_to(venv):
            break
        if problem := _problem_with(name, package.version, machine):
            print(f"The {name} {package.version} that is here {problem}, so p2pd gets one of its own.")
            break
        print(f"Using the {name} {package.version} that is here.")
        found[name] = package
    return found


def _problem_with(name: str, version: str, machine: GpuHost) -> str | None:
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (bounds,) = (each for each in required if re.match(rf"{name}[<>]", each))
    for sign, bound in re.findall(r"(>=|<)([0-9.]+)", bounds):
        if (_numbers(version) >= _numbers(bound)) != (sign == ">="):
            return f"is not {sign}{bound}"
    if name == "torch" and machine.driver:
        tried = subprocess.run([sys.executable, "-c", _KERNEL], capture_output=True, check=False)
        return "cannot run a kernel on the GPU" if tried.returncode else None
    return None


def suitable_build(machine: GpuHost) -> Build:
    if build := build_for(machine):
        return build
    problem = f"No PyTorch that p2pd works with suits driver {machine.driver} and these cards."
    print(f"warning: {problem} `p2pd doctor` will say more.", file=sys.stderr)
    return BUILDS[0]


def constraints(borrowed: dict[str, metadata.Distribution], torch_version: str) -> str:
    """The lock, less what must match a borrowed package."""
    versions = {"torch": torch_version} | {name: package.version for name, package in borrowed.items()}
    needed = (each for package in borrowed.values() for each in package.requires or ())
    free = {*versions, *(_name_in(each) for each in needed if "extra" not in each)}
    locked = [line for line in (ROOT / "requirements.lock").read_text().split() if _name_in(line) not in free]
    return "\n".join(locked + [f"{name}=={version}" for name, version in versions.items()])


def install(venv: Path, pip_arguments: list[str], *, own: bool) -> None:
    machine = survey()
    borrowed = {} if own else borrowable(venv, machine)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    (packages,) = venv.glob(f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages")
    # Unlike --system-site-packages, this also reaches a PyTorch in another virtual environment.
    folders = dict.fromkeys(f"{_folder_of(package)}\n" for package in borrowed.values())
    (packages / "borrowed.pth").write_text("".join(folders))
    pip = [str(venv / "bin/python"), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    build = BUILDS[0] if borrowed else suitable_build(machine)
    if not build.is_on_pypi:
        cuda = ".".join(map(str, build.cuda))
        print(f"Installing PyTorch {build.version} for CUDA {cuda}, which suits this machine.")
        subprocess.run([*pip, *build.pip_arguments], check=True)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        print(constraints(borrowed, build.version), file=file, flush=True)
        subprocess.run([*pip, "-c", file.name, *pip_arguments], check=True)


def install_light(venv: Path, pip_arguments: list[str]) -> None:
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    python, quiet = venv / "bin/python", ["--quiet", "--disable-pip-version-check"]
    subprocess.run([python, "-m", "pip", "install", *quiet, "--no-deps", *pip_arguments], check=True)
    subprocess.run([python, "-P", "-m", "p2pd.light", *quiet, "-c", ROOT / "requirements.lock"], check=True)


def _folder_of(package: metadata.Distribution) -> Path:
    return Path(str(package.locate_file(""))).resolve()


def _name_in(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement, maxsplit=1)[0].lower().replace("_", "-")


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.split(r"[^0-9.]", version)[0].strip(".").split(".")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--own", action="store_true", help="borrow nothing")
    parser.add_argument("--light", action="store_true", help="leave out what only training needs")
    parser.add_argument("--build", action="store_true", help="only print the PyTorch that suits this machine")
    parser.add_argument("venv", type=Path, nargs="?", default=Path(".venv"))
    parser.add_argument("pip_arguments", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if arguments.build:
        print(*(build_for(survey()) or BUILDS[0]).pip_arguments)
        return 0
    try:
        if arguments.light:
            install_light(arguments.venv.resolve(), arguments.pip_arguments)
        else:
            install(arguments.venv.resolve(), arguments.pip_arguments, own=arguments.own)
    except subprocess.CalledProcessError:
        remedy = "Its message is above. Mend that, such as the network or a full disk, and run this again."
        print(f"error: Installing into {arguments.venv} failed. {remedy}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
