"""The arguments with which `p2pd up` founds a run."""

import shlex
from typing import Any

from p2pd.cli.common import warn
from p2pd.cli.container.variables import INIT_ARGS, arguments
from p2pd.core.config import NodeSettings
from p2pd.core.config_reader import check_settings


def init_arguments(given: dict[str, Any]) -> list[str]:
    """A run's settings are for good, so `init` must see the learner that it chooses or checks them for."""
    node, words = check_settings(given, NodeSettings, "The P2PD_ variables"), arguments(INIT_ARGS)
    named = {word.partition("=")[0] for word in words}
    if named & {"--data", "--script"}:
        return words
    if node.script:
        return [f"--script={shlex.join(node.script)}", *words]
    if any(each.fields or each.encoding or each.eval_split for each in node.datasets):  # no option says so
        if "--model" in named:
            warn(
                "The run's settings are chosen without a look at the data, since a table in P2PD_DATA has"
                f" its own way of reading. To choose them yourself, name a run's file in {INIT_ARGS}."
            )
        return words
    return [*_data_options(node), *words] if node.data else words


def _data_options(node: NodeSettings) -> list[str]:
    options = [f"--data={each.path}" for each in node.datasets]
    options += [f"--share={each.share}" for each in node.datasets if each.share]
    options += [f"--field={role}={name}" for role, name in (node.data_fields or {}).items()]
    options += ["--skip-bad"] if node.skip_bad_records else []
    single = {
        "eval-data": node.eval_data,
        "eval-split": node.eval_split,
        "encoding": node.data_encoding,
        "devices": ",".join(node.devices),
    }
    return [*options, *(f"--{name}={value}" for name, value in single.items() if value)]
