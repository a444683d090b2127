"""The errors that visualgen raises on purpose, and the helpers that put a user's text into their messages."""

import difflib
import reprlib
from collections.abc import Iterable, Sequence

LONGEST_QUOTE = 80  # characters
LONGEST_EXCERPT = 300  # room for any path that a person would type
LONGEST_LINE = 1000
LONGEST_MESSAGE = 4000
MOST_DIGITS = 100  # of a whole number. Python takes quadratic time to read or write one, and gives up at 4,300
MOST_NAMED = 10  # of the keys or the problems that one message lists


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


class _ShortRepr(reprlib.Repr):
    """Unlike its base, it never writes out the whole of a long number or of a file's bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxstring = LONGEST_QUOTE
        self.maxother = LONGEST_QUOTE

    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if abs(x) < 10**MOST_DIGITS else f"a number of over {MOST_DIGITS} digits"

    def repr_bytes(self, x: bytes, level: int) -> str:
        return self.repr_instance(x[: 2 * LONGEST_QUOTE], level)


_SHORT = _ShortRepr()


def quote(value: object) -> str:
    """Show a user's value in a message: escaped, and cut short if it is long."""
    return excerpt(_SHORT.repr(value))


def quote_some(values: Sequence[object]) -> str:
    """Quote the first few values, and count the rest."""
    named = ", ".join(map(quote, values[:MOST_NAMED]))
    return named if len(values) <= MOST_NAMED else f"{named} and {len(values) - MOST_NAMED:,} more"


def excerpt(text: object, limit: int = LONGEST_EXCERPT) -> str:
    """Show a user's path or key, or another library's words about one, without quotes: escaped, and cut short."""
    return cut_middle(printable(cut_middle(str(text), limit)), limit)


def first_lines(problems: Sequence[str], most: int = 2 * MOST_NAMED) -> list[str]:
    """Keep the first problems, each as one line of a sane length, and count the rest in a last line."""
    lines = [excerpt(problem, LONGEST_LINE) for problem in problems[:most]]
    return lines if len(problems) <= most else [*lines, f"and {len(problems) - most:,} more"]


def suggest(wrong: object, options: Iterable[str]) -> str:
    """Return `; did you mean 'x'?` for the option that is nearest to `wrong`, or nothing if none is near."""
    by_spelling = {option.lower(): option for option in options}
    nearest = difflib.get_close_matches(str(wrong)[:LONGEST_QUOTE].lower(), by_spelling, n=1)
    return f"; did you mean {quote(by_spelling[nearest[0]])}?" if nearest else ""


def printable(text: str) -> str:
    """Write control characters as escapes, so that a user's text cannot drive the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def shorten(text: str, limit: int = LONGEST_MESSAGE) -> str:
    """Make a whole message safe to show: escape all but its line breaks, and cut out the middle of a long one.

    This is the last defence, where errors leave the program. A user's text is best cut where it enters a message.
    """
    lines = cut_middle(text, limit).split("\n")  # cut first, since escaping megabytes takes seconds
    return cut_middle("\n".join(map(printable, lines)), limit)


def describe_error(error: Exception) -> str:
    """Return an error's message as it may be shown. An OSError's is one line, and holds the whole of a file's name."""
    return excerpt(error, 2 * LONGEST_EXCERPT) if isinstance(error, OSError) else shorten(str(error))


def cut_middle(text: str, limit: int) -> str:
    """Return at most `limit` characters: the text's two ends, with three dots between them."""
    if len(text) <= limit:
        return text
    kept = (limit - 3) // 2
    return f"{text[:kept]}...{text[-kept:]}"
