"""What a check is, what it finds, and how it runs.

Checks run in a child process, so that one that crashes or hangs costs only its own lines of the report.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple

TIMEOUT_SECONDS = 600  # for one line of the report. A first run compiles kernels
SECONDS_TO_EXIT = 2


class Diagnosis(NamedTuple):
    """One line of the report."""

    status: Literal["ok", "skip", "FAIL"]  # skip: it is absent, and this machine can do without it
    name: str
    text: str


class Check(NamedTuple):
    name: str  # of the line that reports its crash
    run: Callable[[], Iterable[Diagnosis]]  # it is sent to another process, so it must pickle


def failure(name: str, error: BaseException) -> Diagnosis:
    return Diagnosis("FAIL", name, f"{type(error).__name__}: {error}")


def attempt(name: str, test: Callable[[], str]) -> Diagnosis:
    """Run a test that returns what it saw, or raises."""
    try:
        return Diagnosis("ok", name, test())
    except Exception as error:  # a broken installation can raise anything
        return failure(name, error)


def answer_checks(pipe: Connection) -> None:
    """Run each check that arrives, in the child. None ends a check's answers, and None from the parent ends this."""
    os.dup2(2, 1)  # what libraries print stays out of the report
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    for check in iter(pipe.recv, None):
        try:
            for diagnosis in check.run():
                pipe.send(diagnosis)
        except Exception as error:  # a broken installation can raise anything
            pipe.send(failure(check.name, error))
        pipe.send(None)


class CheckProcess:
    """A child process that runs checks, one after another."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, child_end = context.Pipe()
        self.process = context.Process(target=answer_checks, args=(child_end,))
        self.process.start()
        child_end.close()

    def run(self, check: Check, timeout: float) -> Iterator[Diagnosis]:
        """Yield what a check finds, and then a failure if the process hangs or dies."""
        try:
            self.pipe.send(check)
            while self.pipe.poll(timeout):
                diagnosis = self.pipe.recv()
                if diagnosis is None:
                    return
                yield diagnosis
            yield Diagnosis("FAIL", check.name, f"it gave no answer in {timeout:g} seconds")
        except (EOFError, ConnectionError):
            self.process.join()
            code = self.process.exitcode or 0
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            yield Diagnosis("FAIL", check.name, f"its process died: {how}")

    def stop(self) -> None:
        """End the process. It is first asked to exit, so that torch's compile workers end with it."""
        with suppress(ConnectionError):
            self.pipe.send(None)
        self.process.join(SECONDS_TO_EXIT)
        self.process.kill()
        self.process.join()
        self.pipe.close()


def run_checks(checks: Iterable[Check], timeout: float = TIMEOUT_SECONDS) -> Iterator[Diagnosis]:
    """Run the checks in a child process, and yield what they find.

    A new child takes over after each failure, since a CUDA error or a half-done import would spoil later answers.
    """
    child = CheckProcess()
    try:
        for check in checks:
            failed = False
            for diagnosis in child.run(check, timeout):
                if diagnosis.status == "FAIL":
                    failed = True
                yield diagnosis
            if failed:
                child.stop()
                child = CheckProcess()
    finally:
        child.stop()
