import os
import signal
import sys

from p2pd.core.startup import importing

if (
    os.getpid() == 1
):  # the kernel drops a signal that process 1 has no handler for, and importing takes a while
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))

with importing():
    from p2pd.cli.main import main

if __name__ == "__main__":
    main()
