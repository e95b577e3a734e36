"""Imports some modules once, then forks a process for each request: `python -P fork_server.py FD MODULE...`.

It imports nothing of the checkout's by itself, so that it can serve an earlier release too.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys

MAX_REQUEST_BYTES = 1 << 17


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


def run(request):
    """As `python ARGS` would."""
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
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, reap)
    run(serve(socket.socket(fileno=int(sys.argv[1]))))
