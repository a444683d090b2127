"""The path under which a reverse proxy shows the server, such as /video: its one spelling, and taking it off."""

import re
from collections.abc import Set
from urllib.parse import unquote

from visualgen.errors import quote

MAX_PREFIX_LENGTH = 1024
SEGMENT = re.compile(r"[\w .~@:+=!$&'()*;-]+")


def normalise_prefix(text: str) -> str:
    """Spell a prefix as ASGI does: decoded, with a slash before it and none after. The root is "".

    Raise ValueError unless it is a plain path. The message is to follow the name of the flag or header.
    """
    path = unquote(text.strip()).removeprefix("/").rstrip("/")
    if not path:
        return ""
    is_plain = all(SEGMENT.fullmatch(segment) and segment not in (".", "..") for segment in path.split("/"))
    if not is_plain or len(path) > MAX_PREFIX_LENGTH:
        raise ValueError(
            f"must be a path such as /video, with no host, and with only the letters and marks that a URL's path has "
            f"(got {quote(text)})"
        )
    return f"/{path}"


def first_segment(path: str) -> str:
    return path.removeprefix("/").partition("/")[0]


def remove_prefix(path: str, prefix: str, route_starts: Set[str]) -> str:
    """Take the prefix off a path, unless the proxy has done so already.

    `route_starts` holds the first segment of each route. It settles the doubt where the prefix looks like a route:
    under the prefix /v1, both /v1/v1/models and /v1/models give /v1/models.
    """
    if not prefix or not f"{path}/".startswith(f"{prefix}/"):
        return path
    rest = path.removeprefix(prefix)
    rest_is_a_route = rest != "" and first_segment(rest) in route_starts
    if first_segment(path) in route_starts and not rest_is_a_route:
        return path
    return rest
