"""The line of work that waits for the worker. Any thread may join it, look, or leave."""

import multiprocessing
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from visualgen.errors import ServerError, VisualGenError
from visualgen.server.worker import CancelledError, Made, Order, Signals


class ShuttingDownError(ServerError):
    pass


@dataclass(eq=False)
class Task:
    prepare: Callable[[], Order]  # called when its turn comes, so a waiting job takes no memory
    future: Future[Made] = field(default_factory=Future)

    def settle(self, outcome: Made | VisualGenError) -> None:
        if isinstance(outcome, Made):
            self.future.set_result(outcome)
        else:
            self.future.set_exception(outcome)


class Tasks:
    def __init__(self) -> None:
        self.signals: Signals = multiprocessing.RawValue(Signals)
        self.waiting: deque[Task] = deque()
        self.running: Task | None = None
        self._changed = threading.Condition()
        self._closed: str | None = None

    def add(self, task: Task) -> Task:
        task.future.set_running_or_notify_cancel()  # from now on only `cancel` below can cancel it
        with self._changed:
            if not self._closed:
                self.waiting.append(task)
                self._changed.notify()
                return task
        task.settle(ShuttingDownError(self._closed))
        return task

    def cancel(self, task: Task) -> None:
        """A running task stops at its next step. A finished one is left alone."""
        with self._changed:
            if task is self.running:
                self.signals.cancel = True
            if task not in self.waiting:
                return
            self.waiting.remove(task)
        task.settle(CancelledError())

    def progress(self, task: Task | None) -> float | None:
        """From 0 to 1 while the task runs, or else None."""
        with self._changed:
            return self.signals.progress if task and task is self.running else None

    def start_next(self, timeout: float) -> Task | None:
        with self._changed:
            self.running = None
            if self._changed.wait_for(lambda: self.waiting, timeout):
                self.signals.progress, self.signals.cancel = 0, False
                self.running = self.waiting.popleft()
            return self.running

    def close(self, reason: str) -> None:
        with self._changed:
            self._closed, left, self.waiting = reason, self.waiting, deque()
        for task in left:
            task.settle(ShuttingDownError(reason))
