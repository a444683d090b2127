"""Log lines for the commands. As a library, visualgen leaves logging to its caller."""

import logging


def log_to_stderr(level: str | int) -> None:
    """Send visualgen's and uvicorn's log lines to stderr, and nowhere else."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    for name in ("visualgen", "uvicorn"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(level)
