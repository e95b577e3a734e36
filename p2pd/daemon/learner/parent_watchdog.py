"""Runs the command in its arguments, which is a user's script, and ends it when stdin closes.

That is how a script follows a daemon that was killed. Else it would wait for the next one, and compete
with the copy which that starts.
"""

import os
import signal
import subprocess
import sys
import threading
import time

_STOP_S = 5.0


def _watch() -> None:
    while os.read(0, 4096):
        pass
    os.killpg(os.getpid(), signal.SIGTERM)  # torchrun needs it, to end ranks that are in other groups
    time.sleep(_STOP_S)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # the script gets it too, and its end is ours
    threading.Thread(target=_watch, daemon=True).start()
    try:
        code = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}.")
    if code == -signal.SIGKILL:
        os.kill(os.getpid(), signal.SIGKILL)  # the daemon has advice for that death
    sys.exit(128 - code if code < 0 else code)


if __name__ == "__main__":
    main(sys.argv[1:])
