"""The dependencies that a light install leaves out, and what to tell a user who needs one after all."""

import importlib.util
import shlex
import sys
from pathlib import Path

from p2pd.core.errors import UsageError

DISTRIBUTION = "p2pd-train"
# Each is imported under the name that it is installed by.
TRAINING_PACKAGES = (
    "torch",
    "transformers",
    "accelerate",
    "bitsandbytes",
    "huggingface_hub",
    "jinja2",
    "peft",
    "pyarrow",
    "tensorboard",
    "tokenizers",
    "tqdm",
)


def is_for_training(name: str) -> bool:
    return name.lower().replace("-", "_") in TRAINING_PACKAGES


def require_training_packages() -> None:
    """It imports none of them."""
    for name in ("torch", "transformers"):
        if importlib.util.find_spec(name) is None:
            raise light_install_error(name)


def is_service_install() -> bool:
    """`deploy/install.sh` made this environment, and its next upgrade replaces it."""
    return "p2pd-releases" in Path(sys.prefix).resolve().parts


def light_install_error(missing: str) -> UsageError:
    checkout = Path(__file__).parents[2]
    # Under the name of what is installed, pip only adds what that lacks.
    command = f"`{shlex.quote(sys.executable)} -m pip install {DISTRIBUTION}`"
    if is_service_install():
        command = "`sudo deploy/install.sh`, in p2pd's checkout"
    elif Path(sys.prefix) == checkout / ".venv":
        command = f"`make -C {shlex.quote(str(checkout))} install`"
    return UsageError(
        "light_install",
        f"This needs {missing}, which a light install leaves out: it relays a run, and cannot train.",
        f"Add the rest with {command}.",
    )
