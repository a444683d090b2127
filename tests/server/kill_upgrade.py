"""Kills the upgrade of a storage at every line that it runs, each time in a new copy.

python -m tests.server.kill_upgrade STORAGE COPIES
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from visualgen.server.storage import Storage

TRACED = ("_upgrade", "transaction", "upgrade_from_format_1", "write_media", "write_atomically")


def open_and_die(folder, lines_left):
    """Open a storage, and kill this process once the traced functions have run that many lines."""

    def trace(frame, event, argument):
        nonlocal lines_left
        if frame.f_code.co_name not in TRACED:
            return None
        if event == "line":
            lines_left -= 1
        if lines_left == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)
    Storage(folder)


if __name__ == "__main__":
    original, copies = map(Path, sys.argv[1:])
    for lines in itertools.count(1):
        copy = shutil.copytree(original, copies / str(lines))
        child = os.fork()
        if child == 0:
            open_and_die(copy, lines)
            os._exit(0)
        _, status = os.waitpid(child, 0)
        if not os.WIFSIGNALED(status):
            sys.exit(os.waitstatus_to_exitcode(status))
