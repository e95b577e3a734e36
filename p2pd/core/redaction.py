"""Keeping passwords and tokens out of text that others wrote, before it is logged."""

import re

_SECRETS = re.compile(
    # What a URL has before its host, but for the example that our own remedies give.
    r"(?<=://)(?!user:password@)(?:[^\s/:@]{0,256}:\S{0,2048}|[^\s/@]{1,2048})(?=@)"
    r"|p2pd[0-9]{1,4}_[0-9A-Za-z]{20,}"
    r"|\bhf_[0-9A-Za-z]{30,}"
)


def redacted(text: str) -> str:
    return _SECRETS.sub("***", text)


def may_hold_secret(text: str) -> bool:
    """Also `user:password@host` with no scheme, which a log could not tell from other text."""
    return redacted(text) != text or re.search(r":\S{1,256}@", text) is not None
