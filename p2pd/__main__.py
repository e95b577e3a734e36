import os
import signal
import sys

from p2pd.core.startup import importing

# The kernel drops a signal that process 1 has no handler for, and importing takes a while.
if os.getpid() == 1:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))

with importing():
    from p2pd.cli.main import main

if __name__ == "__main__":
    main()
