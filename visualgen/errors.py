"""The errors that visualgen raises on purpose, and the helpers that put a user's text into their messages."""

import difflib
import reprlib
from collections.abc import Iterable

LONGEST_QUOTE = 80  # characters
LONGEST_MESSAGE = 4000

_SHORT = reprlib.Repr()
_SHORT.maxstring = LONGEST_QUOTE
_SHORT.maxother = LONGEST_QUOTE


class VisualGenError(Exception):
    """The base of the errors below."""


class ConfigError(VisualGenError, ValueError):
    """A config is unreadable or invalid, or asks for something that is not built."""


class CheckpointError(VisualGenError, ValueError):
    """A model cannot be found, or its files cannot be run as they are."""


class NoRoomError(CheckpointError):
    """A model's weights do not fit on the device."""


class RequestError(VisualGenError, ValueError):
    """A request was refused. Sending it again will not help."""

    def __init__(self, message: str, *, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class GuardrailError(RequestError):
    """The guardrail blocked a prompt, or could not check it."""


class GenerationError(VisualGenError, RuntimeError):
    """A valid request gave no usable result."""


class OutOfMemoryError(GenerationError):
    """The same request may work when more memory is free, so a server answers 503."""


class DiskError(GenerationError):
    """The chunks of a long clip could not be kept, most often for lack of room."""


class WorkerLostError(GenerationError):
    """A process that holds the model died, or met an error after which every later call would fail too."""


class RanksOutOfMemoryError(OutOfMemoryError, WorkerLostError):
    """One of several ranks ran out in mid-step, so all must start again."""


class ServerError(VisualGenError, RuntimeError):
    """A server could not be started or reached."""


def quote(value: object) -> str:
    """Show a user's value in a message: escaped, and cut short if it is long."""
    return _SHORT.repr(value)


def suggest(wrong: object, options: Iterable[str]) -> str:
    """Return `; did you mean 'x'?` for the option that is nearest to `wrong`, or nothing if none is near."""
    by_spelling = {option.lower(): option for option in options}
    nearest = difflib.get_close_matches(str(wrong)[:LONGEST_QUOTE].lower(), by_spelling, n=1)
    return f"; did you mean {by_spelling[nearest[0]]!r}?" if nearest else ""


def printable(text: str) -> str:
    """Write control characters as escapes, so that a user's text cannot drive the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def shorten(text: str) -> str:
    """Make a whole message safe to show: escape all but its line breaks, and cut out the middle of a long one.

    This is the last defence, where errors leave the program. A user's text is best cut where it enters a message.
    """
    lines = cut_middle(text, LONGEST_MESSAGE).split("\n")  # cut first, since escaping megabytes takes seconds
    return cut_middle("\n".join(map(printable, lines)), LONGEST_MESSAGE)


def cut_middle(text: str, limit: int) -> str:
    """Return at most `limit` characters: the text's two ends, with three dots between them."""
    if len(text) <= limit:
        return text
    kept = (limit - 3) // 2
    return f"{text[:kept]}...{text[-kept:]}"
