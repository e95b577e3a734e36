"""What a node tells the other members of its learner's failure."""

import re

from p2pd.core.errors import P2pdError
from p2pd.core.queued_runs import MAX_CAUSE_CHARS

# Any other message may quote the node's data, or whatever its script printed.
_QUOTABLE = {
    "already_quantized",
    "bad_checkpoint",
    "bad_devices",
    "bad_model",
    "disk_full",
    "hub_unreachable",
    "learner_hung",
    "light_install",
    "missing_tensor",
    "no_dataset",
    "no_model",
    "os_error",
    "out_of_memory",
    "quantized_base",
    "sequence_too_long",
    "unknown_architecture",
    "unknown_model",
    "unknown_target",
    "unsupported_adapter",
    "unsupported_model",
    "unsupported_quantization",
    "wrong_base",
    "wrong_shape",
}
_IN_OUTLINE = {
    "bad_chat": "Its conversations do not fit this run's chat template.",
    "bad_data": "Its data is missing or broken, or does not fit this run's chat template.",
    "bad_start": "The head that it starts from is not on the owner's node.",
    "bad_template": "This run's chat template fails on its data.",
    "no_reference": "Its data holds preference pairs, which need a run with an adapter.",
    "spool_failed": "Its disk cannot take the learner's copy of its data.",
    "learner_killed": "Its learner was killed, perhaps for want of memory.",
    "rank_died": "A rank of its learner died, perhaps for want of memory.",
}
_FOLDERS = re.compile(r"(?<![\w.:/-])/(?:[^/`\n:]+/)+")


def public_cause(error: P2pdError) -> str:
    if error.reason in _QUOTABLE:
        return _FOLDERS.sub("", error.message)[:MAX_CAUSE_CHARS]
    return _IN_OUTLINE.get(error.reason, f"Its learner fails ({error.reason[:40]}).")
