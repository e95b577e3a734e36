"""Which machine has a home that several machines can see.

The ledger is safe only while all its users share one kernel's cache of it. File locks cannot ensure that:
commands take none, and many network file systems keep a lock to the machine that took it. So the holder names
itself in a file, and touches that while it lives.
"""

import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from p2pd.core.canonical import Name, Record
from p2pd.core.errors import P2pdError
from p2pd.core.file_system import may_be_shared
from p2pd.core.files import is_locked
from p2pd.core.home import Home

LEASE_S = 60.0
_RENEW_S = 5.0
_SETTLE_S = 0.5
# The file is overwritten in place. That needs no free space, and no other machine's cache of names hides it.
_FILE_BYTES = 1024


class Lease(Record):
    """`lease.json` in the home. It is blank while nobody has the home."""

    version: Literal[1] = 1
    mount: Name
    host: Name
    slurm_job: Name | None = None
    nonce: Name


def lease_file(home: Home) -> Path:
    return home.lock_file.with_name("lease.json")


def refuse_if_elsewhere(home: Home) -> None:
    lease, age_s = _read(home)
    if lease is None or lease.mount == _mount(home):
        return
    # A suspended job renews nothing, and keeps its lock.
    if age_s > LEASE_S and not is_locked(home.lock_file):
        return
    where, how = lease.host, "Run the command there."
    if lease.slurm_job:
        where += f", in Slurm job {lease.slurm_job}"
        how = f"Run the command there, after `srun --jobid {lease.slurm_job} --overlap`."
    raise P2pdError(
        "home_elsewhere",
        f"{home.path} is in use on {where}, and only one machine at a time may open it.",
        f"{how} If that daemon has died, the home is free {LEASE_S:g} s later.",
    )


@contextmanager
def leased(home: Home) -> Iterator[None]:
    """The caller has the home's lock, and has found no lease of another machine."""
    if not may_be_shared(home.path):
        lease_file(home).unlink(missing_ok=True)  # the home may have been copied from one that is
        yield
        return
    job = os.environ.get("SLURM_JOB_ID", "")[:20] or None
    own = Lease(mount=_mount(home), host=socket.gethostname(), slurm_job=job, nonce=secrets.token_hex(8))
    _write(home, own.model_dump_json())
    time.sleep(_SETTLE_S)  # of two machines that start together, the one that wrote last goes on
    refuse_if_elsewhere(home)
    released = threading.Event()
    renewer = threading.Thread(target=_renew, args=(home, own, released), name="lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with suppress(OSError):  # then it runs out
            if _read(home)[0] == own:
                _write(home, "")


def _renew(home: Home, own: Lease, released: threading.Event) -> None:
    file = lease_file(home)
    while not released.wait(_RENEW_S):
        with suppress(OSError):  # the daemon's own writes fail too, and it reports those
            if file.read_bytes().strip() == own.model_dump_json().encode():
                os.utime(file)
                continue
            try:
                print(f"error: Another machine has taken over {home.path}.", file=sys.stderr, flush=True)
            finally:
                os._exit(1)  # an orderly stop would write to a ledger that is no longer ours


def _mount(home: Home) -> str:
    """Equal for processes that share their locks and their cache of the home's files."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{home.path.stat().st_dev}"


def _read(home: Home) -> tuple[Lease | None, float]:
    """The lease, and the time since it was renewed."""
    try:
        with lease_file(home).open("rb") as file:  # opening makes NFS ask its server, as `stat` would not
            lease = Lease.model_validate_json(file.read(_FILE_BYTES), extra="ignore")
            return lease, time.time() - os.fstat(file.fileno()).st_mtime
    except (FileNotFoundError, NotADirectoryError, PermissionError, ValidationError):
        return None, 0.0


def _write(home: Home, text: str) -> None:
    with os.fdopen(os.open(lease_file(home), os.O_WRONLY | os.O_CREAT, 0o664), "wb") as file:
        file.write(text.encode().ljust(_FILE_BYTES))
        file.flush()
        os.fsync(file.fileno())
