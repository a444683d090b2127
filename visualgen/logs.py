"""Log lines for the commands. As a library, visualgen leaves logging to its caller."""

import json
import logging
import traceback
from contextvars import ContextVar
from datetime import datetime
from typing import Literal, NamedTuple

from visualgen.errors import cut_middle, shorten

LogFormat = Literal["text", "json"]
LONGEST_TRACEBACK = 100_000  # characters

# The request or the job that this thread or task is working for. Every line that it logs names it.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def timestamp(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")


def describe_exception(record: logging.LogRecord) -> str:
    """Write a traceback. Each line is cut by itself, as the first cause of a chain stands in the middle."""
    assert record.exc_info
    lines = cut_middle("".join(traceback.format_exception(record.exc_info[1])), LONGEST_TRACEBACK).splitlines()
    return "\n".join(map(shorten, lines))


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Write a record. Its further lines are indented, so that no user's text can pass for a record of its own."""
        message = shorten(record.getMessage())
        if record.exc_info:
            message += f"\n{describe_exception(record)}"
        if request_id.get():
            message = f"[{request_id.get()}] {message}"
        return f"{timestamp(record)} {record.levelname} {message}".replace("\n", "\n    ")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Write a record as one line. A caller adds keys with `extra={"fields": {...}}`."""
        line = {"time": timestamp(record), "level": record.levelname, "message": shorten(record.getMessage())}
        if request_id.get():
            line["request_id"] = str(request_id.get())
        if record.exc_info:
            line["traceback"] = describe_exception(record)
        return json.dumps(line | getattr(record, "fields", {}))


class LogSetup(NamedTuple):
    """The arguments of `log_to_stderr`, for a child process that should log as its parent does."""

    level: int
    format: LogFormat

    @classmethod
    def of_this_process(cls) -> "LogSetup":
        logger = logging.getLogger("visualgen")
        is_json = any(isinstance(handler.formatter, JsonFormatter) for handler in logger.handlers)
        return cls(logger.getEffectiveLevel(), "json" if is_json else "text")


def log_to_stderr(level: str | int, format: LogFormat = "text") -> None:
    """Send visualgen's and uvicorn's log lines to stderr, and nowhere else."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if format == "json" else TextFormatter())
    for name in ("visualgen", "uvicorn"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(level)
    if format == "json":  # whatever reads it expects every line to parse
        logging.getLogger().handlers = [handler]
        logging.captureWarnings(True)
