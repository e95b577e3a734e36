"""Python imports this at its start. It lists where the project's modules come from, in $LOADED_FILES/PID."""

import os
import sys
from pathlib import Path


class Spy:
    """Asks the other finders in their order, as Python would, so it also sees an editable install's."""

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in ("p2pd", "tests"):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.origin:
            # Written at once, since daemons and learners may end without running exit handlers.
            with Path(os.environ["LOADED_FILES"], str(os.getpid())).open("a") as listing:
                print(spec.origin, file=listing)
        return spec


sys.meta_path.insert(0, Spy())
