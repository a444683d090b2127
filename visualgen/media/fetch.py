"""Downloads an input image."""

import time

from visualgen.errors import RequestError, quote
from visualgen.media.images import MAX_IMAGE_BYTES

FETCH_SECONDS = 30


def fetch_image(url: str) -> bytes:
    """Download an image. Redirects are refused, since they could lead away from an address that a server allows."""
    import requests  # it is slow to import
    import urllib3

    data = bytearray()
    deadline = time.monotonic() + FETCH_SECONDS
    try:
        with requests.get(url, stream=True, allow_redirects=False, timeout=FETCH_SECONDS) as reply:
            if reply.is_redirect:
                raise ValueError("redirects are not followed")
            if reply.status_code != 200:
                raise ValueError(f"it answered {reply.status_code}")
            while chunk := reply.raw.read1(1 << 16, decode_content=True):
                data += chunk
                if len(data) > MAX_IMAGE_BYTES or time.monotonic() > deadline:
                    raise ValueError(f"it is past the limit of {MAX_IMAGE_BYTES >> 20} MiB or {FETCH_SECONDS} s")
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise RequestError(f"image_reference: cannot fetch {quote(url)} ({type(error).__name__})") from None
    except ValueError as error:
        raise RequestError(f"image_reference: cannot fetch {quote(url)}: {error}") from None
    return bytes(data)
