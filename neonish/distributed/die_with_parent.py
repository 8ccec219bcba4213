"""`die_with_parent.py PARENT PROGRAM ARGUMENT...` executes a program that dies with its parent.

Linux kills it however the parent ends. PARENT is that process's id, or 0 if it is not known.

It imports nothing of neonish, so that it starts at once.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    _, parent, *command = sys.argv
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if int(parent) not in (0, os.getppid()):  # it has ended already
        sys.exit(1)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(command[0], command)
