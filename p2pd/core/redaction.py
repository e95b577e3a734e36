"""Keeping passwords and tokens out of text that others wrote, before it is logged."""

import re

_SECRETS = re.compile(
    r"(?<=://)(?:[^\s/:@]{0,256}:\S{0,256}|[^\s/@]{1,256})(?=@)"  # what a URL has before its host
    r"|p2pd[0-9]{1,4}_[0-9A-Za-z]{20,}"
    r"|\bhf_[0-9A-Za-z]{30,}"
)


def redacted(text: str) -> str:
    return _SECRETS.sub("***", text)
