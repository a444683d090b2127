"""What a process that holds a model says of itself, for a server's watchdog and its metrics."""

import sys
import threading
import traceback
from typing import NamedTuple

import psutil

RANK_MODULE = "visualgen.engine.rank"  # what the ranks run. The watchdog knows them by it


class Vitals(NamedTuple):
    used_bytes: int  # of the device's memory
    total_bytes: int
    on_gpu: bool = False
    moves: int = 0  # on a GPU: see `MoveCounter`


def cpu_vitals() -> Vitals:
    return Vitals(psutil.Process().memory_info().rss, psutil.virtual_memory().total)


class MoveCounter:
    """Tells a GPU that works from one that hangs, by whether the main thread gets from one call to another.

    CPU time cannot tell them apart, as a thread that waits for a GPU keeps a core busy.
    """

    def __init__(self) -> None:
        self._moves = 0
        self._place: list[tuple[object, int]] = []

    def look(self) -> int:
        """Return how many looks, from another thread, have found the main thread in a new place."""
        innermost = sys._current_frames().get(threading.main_thread().ident or 0)
        place: list[tuple[object, int]] = []
        if innermost:
            place = [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(innermost)]
        if place != self._place:
            self._place = place
            self._moves += 1
        return self._moves
