"""Says why a download from the Hub failed. huggingface_hub often wraps the cause in an error about its cache."""

import errno
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx

from visualgen.errors import quote

MORE_ROOM = "free some space, or set HF_HUB_CACHE to a folder on a larger disk"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def explain_reply(error: errors.HfHubHTTPError, repo: str, revision: str | None) -> str:
    status = error.response.status_code
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {quote(revision or 'main')}"
    if status == 401 and "authorization" in error.response.request.headers:
        return "the Hub rejected your token. Correct or unset HF_TOKEN, or run `hf auth login` again"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its licence on its page, and run `hf auth login` with that account"
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            "there is no such repository, or it is private and needs `hf auth login`. "
            f"Nor is there a folder {Path(repo).absolute()}"
        )
    said = f" ({error.server_message})" if error.server_message else ""
    if status == 429 or status >= 500:
        return f"the Hub is busy or down, and answered {status}{said}. Try again later"
    return f"the Hub refused the request with {status}{said}"


def explain(error: Exception, repo: str, revision: str | None) -> str:
    cache = constants.HF_HUB_CACHE
    not_cached = f"the cache in {cache} does not hold all of it"
    if not Path(cache, f"models--{repo.replace('/', '--')}").exists():
        not_cached = f"it is not in the cache in {cache}. Nor is there a folder {Path(repo).absolute()}"
    for cause in causes(error):
        number = cause.errno if isinstance(cause, OSError) else None
        if isinstance(cause, errors.HfHubHTTPError):
            return explain_reply(cause, repo, revision)
        if isinstance(cause, httpx.TransportError):
            return f"the Hub cannot be reached ({one_line(cause)}), and {not_cached}"
        # The Xet downloader passes on only the text of the system's error.
        if number in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(cause):
            return f"the disk that holds {cache} is full: {MORE_ROOM}"
        if number in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            return f"the cache in {cache} cannot be written ({one_line(cause)}): set HF_HUB_CACHE to another folder"
    if constants.is_offline_mode():
        return f"offline mode is on (HF_HUB_OFFLINE), and {not_cached}"
    return one_line(error)
