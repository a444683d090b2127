"""Runs a `visualgen` command from a cell, for the jobs that have no Python call.

`!visualgen ...` would depend on PATH, print a terminal's escape codes, and let a failure pass in CI.
"""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from typing import IO

from visualgen.errors import VisualGenError
from visualgen.files import PathLike

POLL_SECONDS = 0.02
SECONDS_TO_STOP = 15
COLOUR_SWITCHES = ("FORCE_COLOR", "CLICOLOR_FORCE")  # Jupyter's kernel sets them


@dataclass(frozen=True)
class FinishedCommand:
    exit_code: int
    output: str  # the standard output alone

    def _ipython_display_(self) -> None:
        """Show nothing: the output was printed as it came."""


def read_lines(stream: IO[str] | None, to_print: SimpleQueue[str] | None) -> str:
    """Read the stream to its end, and queue each line for the cell's thread: Jupyter sorts output by thread."""
    assert stream is not None, "the process was started with pipes"
    lines = []
    for line in stream:
        lines.append(line)
        if to_print is not None:
            to_print.put(line)
    return "".join(lines)


def print_waiting(to_print: SimpleQueue[str]) -> None:
    while not to_print.empty():
        print(to_print.get(), end="")


def end_process(process: subprocess.Popen[str]) -> None:
    """End the process if it still runs: first as Ctrl-C does, so that it can tidy up, and then by force."""
    process.send_signal(signal.SIGINT)
    try:
        process.wait(SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        process.kill()


def run_command(
    *arguments: object,
    may_fail: bool = False,
    show: bool = True,
    cwd: PathLike | None = None,
    interrupt_when: Callable[[], object] | None = None,
) -> FinishedCommand:
    """Print the command as one would type it, and then its output as it comes. A failure raises.

    With `may_fail`, or after Ctrl-C has been sent because `interrupt_when()` came true, the exit code is printed
    instead. `show=False` hides the standard output, for a command that prints JSON.
    """
    words = [str(argument) for argument in arguments]
    print("$", shlex.join(["visualgen", *words]))
    environment = {name: value for name, value in os.environ.items() if name not in COLOUR_SWITCHES}
    process = subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "visualgen", *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=cwd,
        env=environment,
        text=True,
        errors="replace",
    )
    to_print: SimpleQueue[str] = SimpleQueue()
    interrupted = False
    with process, ThreadPoolExecutor() as pool:
        output = pool.submit(read_lines, process.stdout, to_print if show else None)
        errors = pool.submit(read_lines, process.stderr, to_print)
        try:
            while process.poll() is None:
                print_waiting(to_print)
                if interrupt_when and not interrupted and interrupt_when():
                    print("^C")
                    process.send_signal(signal.SIGINT)
                    interrupted = True
                time.sleep(POLL_SECONDS)
        finally:
            end_process(process)
    print_waiting(to_print)

    if may_fail or interrupted:
        print(f"(exit code {process.returncode})")
    elif process.returncode:
        cause = errors.result()
        if not cause:
            cause = output.result()
        raise VisualGenError(f"the command ended with exit code {process.returncode}: {cause.strip()[-500:]}")
    return FinishedCommand(process.returncode, output.result())
