"""Kills a worker that makes no progress, so that the supervisor starts another.

What counts as progress depends on what the worker is being waited for:

- Nothing: its pulse, which counts unless one of its processes is stopped.
- Loading, encoding, or generating on a CPU: any real use of a CPU or a disk, by it or by a process that it started.
- Generating on a GPU: a move from one call to another, or a compiler's use of a CPU. The CPU time of a process that
  holds a GPU does not count, since one that waits for a hung GPU keeps a core busy.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Self

import psutil

from visualgen.server.worker_process import WorkerProcess
from visualgen.vitals import RANK_MODULE

log = logging.getLogger(__name__)

MIN_LOOK_SECONDS = 0.25
MAX_LOOK_SECONDS = 1  # a look goes through all the machine's processes
MAX_FROZEN_SECONDS = 10  # after which the server is not ready, though the worker is given until the limit
# Between two looks. A process that only polls, or writes a line to the log, stays below both.
BUSY_SHARE_OF_A_CORE = 0.1
BUSY_DISK_BYTES = 64 << 10


class Usage(NamedTuple):
    """What a process has used since it started."""

    cpu_seconds: float
    disk_bytes: int


def measure_usage(process: psutil.Process) -> Usage:
    times = process.cpu_times()
    cpu_seconds = times.user + times.system + times.children_user + times.children_system  # a compiler ends quickly
    try:
        disk = process.io_counters()
        return Usage(cpu_seconds, disk.read_bytes + disk.write_chars)
    except (psutil.AccessDenied, AttributeError):  # macOS and some sandboxes do not tell
        return Usage(cpu_seconds, 0)


def is_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


class Watchdog:
    """Watches one worker from a thread of its own, for the length of a `with` block."""

    def __init__(self, worker: WorkerProcess, limit_seconds: float, is_stopping: Callable[[], bool]) -> None:
        self._worker = worker
        self._limit_seconds = limit_seconds
        self._look_seconds = min(max(limit_seconds / 100, MIN_LOOK_SECONDS), MAX_LOOK_SECONDS)
        self._is_stopping = is_stopping
        self._quiet_seconds = 0.0  # since the last progress
        self._frozen_seconds = 0.0  # since the last progress or pulse
        self._pulses = 0
        self._position = (0, 0)
        self._usage: dict[int, Usage] = {}  # by process id, at the last look
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    @property
    def is_frozen(self) -> bool:
        """Whether the worker has shown no sign of life for so long that a balancer should send requests elsewhere."""
        return self._frozen_seconds >= min(self._limit_seconds / 2, MAX_FROZEN_SECONDS)

    def look(self, elapsed_seconds: float) -> None:
        """Check for progress since the last look, and kill the worker if there has been none for too long."""
        tasks = self._worker.tasks.copy()
        pulses = self._worker.shared.pulses
        processes = self._worker.processes()
        has_pulsed = pulses != self._pulses and not any(map(is_stopped, processes))
        self._pulses = pulses
        position = (self._worker.shared.steps, self._worker.shared.moves)
        has_moved = position != self._position
        self._position = position

        if tasks and not has_moved:
            may_wait_for_gpu = "generating" in tasks and self._worker.shared.on_gpu
            has_progressed = self._has_used_resources(processes, elapsed_seconds, may_wait_for_gpu=may_wait_for_gpu)
        else:
            has_progressed = has_moved or has_pulsed
            self._usage = {}

        self._quiet_seconds = 0 if has_progressed else self._quiet_seconds + elapsed_seconds
        self._frozen_seconds = 0 if has_progressed or has_pulsed else self._frozen_seconds + elapsed_seconds
        if self._quiet_seconds >= self._limit_seconds:
            state = f"while {' and '.join(sorted(tasks))}" if tasks else "while idle"
            reason = f"the worker made no progress for {self._limit_seconds:g} s {state} (--stall_seconds)"
            log.error("Killing worker %s, as %s", self._worker.pid, reason)
            self._worker.kill_as_stalled(reason)

    def _watch(self) -> None:
        looked_at = time.monotonic()
        while not self._done.wait(self._look_seconds) and not self._worker.stall:
            if self._is_stopping():
                self._worker.kill()  # if it is frozen, a message to it or from it would never end
                return
            now = time.monotonic()
            self.look(min(now - looked_at, 2 * self._look_seconds))  # Ctrl-Z stops both processes
            looked_at = now

    def _has_used_resources(
        self, processes: list[psutil.Process], elapsed_seconds: float, *, may_wait_for_gpu: bool
    ) -> bool:
        """Say whether any of the worker's processes has been busy since the last look, if that measured them too."""
        earlier = self._usage
        self._usage = {}
        is_busy = False
        for process in processes:
            with contextlib.suppress(psutil.Error):  # it has just ended
                now = measure_usage(process)
                self._usage[process.pid] = now
                before = earlier.get(process.pid, Usage(0, 0))
                may_spin = may_wait_for_gpu and (process.pid == self._worker.pid or RANK_MODULE in process.cmdline())
                if now.cpu_seconds - before.cpu_seconds >= BUSY_SHARE_OF_A_CORE * elapsed_seconds and not may_spin:
                    is_busy = True
                if now.disk_bytes - before.disk_bytes >= BUSY_DISK_BYTES:
                    is_busy = True
        return is_busy and bool(earlier)
