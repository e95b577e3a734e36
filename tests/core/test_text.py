"""Settings files and tokens are decoded as data is."""

import io

import pytest

from p2pd.cli.common import read_token
from p2pd.core.config import RunFile
from p2pd.core.config_reader import load_settings
from p2pd.core.errors import UsageError
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def pipe(monkeypatch, content):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_settings_and_a_piped_token_in_each_encoding(tmp_path, monkeypatch, encoding):
    (tmp_path / "run.toml").write_bytes('name = "café"\r\n'.encode(encoding))
    assert load_settings(tmp_path / "run.toml", RunFile).name == "café"
    token = Token.issue(Key.generate(), "ab" * 32)
    pipe(monkeypatch, f"{token.text()}\r\n".encode(encoding))
    assert read_token("-") == token


def test_bytes_that_are_not_text_are_refused_with_their_place(tmp_path, monkeypatch):
    (tmp_path / "run.toml").write_bytes(b'# one\r# two\rname = "caf\xe9"')
    with pytest.raises(UsageError, match="line 3, is not UTF-8"):
        load_settings(tmp_path / "run.toml", RunFile)
    pipe(monkeypatch, b"p2pd1_abc\xff")
    with pytest.raises(UsageError, match="characters that no token does"):
        read_token("-")
