"""Runs a program, and ends it with all its descendants as soon as standard input closes.

The worker holds the other end of that pipe, so this works even if the worker is killed. It is run as a file:
`python guard.py PROGRAM ARG...`. It exits as the program does.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 3


def guard(arguments: list[str]) -> int:
    if sys.platform == "linux":  # Orphans become children of this process, even those that start their own session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        program = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, start_new_session=True)
    except (OSError, ValueError) as error:
        print(f"{arguments[0]} cannot be started: {error}", flush=True)
        return 127
    while program.poll() is None and not select.select([sys.stdin], [], [], 0.02)[0]:
        pass
    code = program.poll()
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with suppress(psutil.Error):
                process.send_signal(number)
        psutil.wait_procs(descendants, timeout=_GRACE_SECONDS)
    return 1 if code is None else 128 - code if code < 0 else code


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # A Ray worker that exits kills its own children, so the guard is its grandchild.
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.setsid()
    sys.exit(guard(sys.argv[1:]))
