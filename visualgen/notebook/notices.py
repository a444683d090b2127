"""Keeps visualgen's warnings readable in a cell that makes many pictures."""

import logging

from IPython.core.getipython import get_ipython


class OncePerCell(logging.Handler):
    """Prints a message unless the running cell has already printed it."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.printed: set[tuple[int, str]] = set()

    def emit(self, record: logging.LogRecord) -> None:
        shell = get_ipython()
        cell = shell.execution_count if shell else 0
        message = self.format(record)
        if (cell, message) not in self.printed:
            self.printed.add((cell, message))
            print(f"{record.levelname.lower()}: {message}")


HANDLER = OncePerCell()


def warn_once_per_cell() -> None:
    """Print each of visualgen's warnings once in a cell, rather than once for every picture. None is hidden."""
    logging.getLogger("visualgen").addHandler(HANDLER)
