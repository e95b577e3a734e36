"""How the model libraries behave in p2pd's own processes. A user's attached script is left alone."""

import logging
import os
import sys
import warnings
from typing import Any, cast

_QUIET = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}


def tame_libraries() -> None:
    """Keep them quiet, and from fetching code. Call it before torch or transformers is imported."""
    os.environ.update(_QUIET | os.environ)
    # Threads that spin while they wait make a step many times slower as soon as the cores are shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    warnings.simplefilter("ignore")
    # Both download and run kernels through this package: on some CPUs, bitsandbytes as it is imported.
    os.environ["USE_HUB_KERNELS"] = "NO"
    sys.modules.setdefault("kernels", cast(Any, None))
    # It then warns that it lacks an inference kernel, which training never uses.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
