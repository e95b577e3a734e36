"""Imports some modules once, then forks a process for each request: `python -P fork_server.py FD MODULE...`.

It imports nothing of the checkout's by itself, so that it can serve an earlier release too.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys

MAX_REQUEST_BYTES = 1 << 17
_CLONE_NEWNET = 0x40000000


def serve(requests):
    """Returns only in a forked process, with its request. Ends when the other side closes."""
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, MAX_REQUEST_BYTES, 4)
        if not message:
            sys.exit()
        if os.fork() == 0:
            requests.close()
            *streams, reports = descriptors
            fork_and_report(streams, reports)
            return json.loads(message)
        for descriptor in descriptors:
            os.close(descriptor)


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def fork_and_report(streams, reports):
    """Returns in the child. The parent writes a line with its id, and later one with its exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        try:
            os.write(reports, b"%d\n" % pid)
            os.write(reports, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for descriptor in (*streams, reports):
        os.close(descriptor)


def enter_namespace(name):
    """Moves the calling thread into a network namespace that `ip netns` has made."""
    handle = os.open(f"/run/netns/{name}", os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).setns(handle, _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter the namespace {name}")
    finally:
        os.close(handle)


def build_schemas():
    """Records put that off until their first use, which every forked process would then repeat."""
    classes = [sys.modules["pydantic"].BaseModel] if "pydantic" in sys.modules else []
    while classes:
        if (each := classes.pop()).__module__.startswith("p2pd."):
            each.model_rebuild(raise_errors=False)
        classes += each.__subclasses__()


def leave_quickly(exit_codes):
    """The last exit handler. Python would go on to free every module, and so copy all the server's pages."""
    if exit_codes and isinstance(exit_codes[0], int):
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_codes[0])


def run(request):
    """As `python ARGS` would."""
    if request["namespace"]:
        enter_namespace(request["namespace"])
    os.chdir(request["folder"])
    os.umask(request["umask"])
    first, *rest = request["args"]
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    atexit.register(leave_quickly, exit_codes := [])
    for name in sys.argv[2:]:
        importlib.import_module(name)
    build_schemas()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, reap)
    try:
        run(serve(socket.socket(fileno=int(sys.argv[1]))))
    except SystemExit as leaving:
        exit_codes.append(leaving.code or 0)
        raise
    exit_codes.append(0)
