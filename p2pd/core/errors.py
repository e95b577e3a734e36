"""Failures that p2pd expects. Anything else is a bug, and keeps its traceback."""


class P2pdError(Exception):
    """A failure with a stable snake_case `reason`, a sentence for people, and what to do about it."""

    exit_code = 1

    def __init__(self, reason: str, message: str, remedy: str = "") -> None:
        super().__init__(reason, message, remedy)
        self.reason = reason
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".strip()


class UsageError(P2pdError):
    """Wrong usage or configuration: trying again unchanged cannot help."""

    exit_code = 2


class DaemonDownError(P2pdError):
    """Nothing answers on the control socket."""

    exit_code = 3


class Refusal(P2pdError):
    """Something from a peer broke a rule. It is counted and named, and never stops the node."""


class BranchRefusal(Refusal):
    """A merge failed because of one of the branches that it joins."""

    def __init__(self, reason: str, message: str, head_id: str) -> None:
        super().__init__(reason, message)
        self.head_id = head_id


def newer_format(what: str, found: int, known: int) -> UsageError:
    return UsageError(
        "newer_format",
        f"{what} has format {found}, and this p2pd knows only up to {known}.",
        "Upgrade p2pd. Nothing was changed.",
    )
