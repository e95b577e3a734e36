"""Why a model could not be read from the hub, and whether trying again can help."""

import errno
from collections.abc import Iterator

from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from p2pd.core.errors import P2pdError, UsageError

# The hub's client has changed its HTTP library twice, and its Xet client raises plain errors.
_NETWORK_PACKAGES = ("httpx", "httpcore", "requests", "urllib3", "ssl")
_NETWORK_SIGNS = ("cas service error", "reqwest", "consistency check failed")
_FULL_SIGNS = ("no space left on device", "disk quota exceeded")


def download_fault(error: BaseException, model: str, message: str) -> P2pdError | None:
    """None if the fault lies with the model's name or files. The daemon retries all but a `UsageError`."""
    causes = list(_causes(error))
    statuses = {getattr(getattr(each, "response", None), "status_code", None) for each in causes}
    if any(map(_is_full_disk, causes)):
        return P2pdError(
            "disk_full",
            f"The disk is full, so `{model}` cannot be downloaded to {constants.HF_HUB_CACHE}.",
            "Make room there, and the download goes on. Or set $HF_HOME to a folder on a larger disk.",
        )
    if any(isinstance(each, GatedRepoError) for each in causes):
        remedy = f"Accept its terms at {constants.ENDPOINT}/{model}, and give the daemon your $HF_TOKEN."
        return UsageError("unknown_model", f"The model `{model}` is gated, and the hub refuses it.", remedy)
    names_nothing = any(isinstance(each, RepositoryNotFoundError | HFValidationError) for each in causes)
    if names_nothing or statuses & {401, 403, 404}:
        return None
    if 429 in statuses:
        remedy = "The hub limits this address. The learner tries again, and $HF_TOKEN raises the limit."
        return P2pdError("hub_unreachable", message, remedy)
    if statuses != {None} or any(map(_is_network, causes)):
        remedy = (
            "Check the network, or name a folder as `model_source` in node.toml. The learner tries again."
        )
        return P2pdError("hub_unreachable", message, remedy)
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_full_disk(error: BaseException) -> bool:
    has_code = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return has_code or any(sign in str(error).lower() for sign in _FULL_SIGNS)


def _is_network(error: BaseException) -> bool:
    return (
        isinstance(error, ConnectionError | TimeoutError)
        or type(error).__name__ == "LocalEntryNotFoundError"
        or type(error).__module__.startswith(_NETWORK_PACKAGES)
        or any(sign in str(error).lower() for sign in _NETWORK_SIGNS)
    )
