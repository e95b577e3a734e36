"""Starts the real command line, and notes each payload that it encodes for its peers.

python -m tests.releases.tapped_daemon FILE run --home DIR
"""

import sys
from pathlib import Path

from p2pd.cli.main import main
from p2pd.daemon.runs.envelopes import RunEnvelope
from p2pd.rounds.messages import Message


def noting(encode, file):
    def noted(record):
        data = encode(record)
        with file.open("a") as lines:
            print(data.hex(), file=lines)
        return data

    return noted


if __name__ == "__main__":
    tap = Path(sys.argv.pop(1))
    Message.encode = noting(Message.encode, tap)
    RunEnvelope.sealed = noting(RunEnvelope.sealed, tap)
    main()
