"""What the soak test sends, and the replies that it expects.

It uses http.client, which sends a path or a header as it is, where `requests` would mend or refuse it.
"""

import contextlib
import http.client
import json
import random
import time
from collections import Counter
from collections.abc import Container
from typing import Any, NamedTuple
from urllib.parse import quote as quote_url
from urllib.parse import urlsplit

import urllib3

from benchmarks.traffic import BAD_FIELDS, FRAME, clip_request, image_request
from visualgen.client.transport import IMAGES, JOBS, SYNC
from visualgen.errors import excerpt, quote

# Each kind is a method of Visitor, and so is `huge`.
MIX = {
    "image": 4,
    "clip": 1,
    "job": 1,
    "keyed_job": 1,
    "deleted_job": 1.5,
    "hang_up": 2,
    "look": 10,
    "unknown_route": 12,
    "wrong_method": 6,
    "wrong_key": 8,
    "bad_field": 6,
    "malformed_json": 10,
    "malformed_form": 8,
    "odd_value": 16,
    "odd_header": 10,
    "odd_query": 4,
}
REFUSED = range(400, 500)
NOT_A_FAULT = range(200, 500)
REPLY_SECONDS = 60
POLL_SECONDS = 0.2
LONGEST_REFUSAL = 20_000  # bytes

POSTS = (IMAGES, SYNC, JOBS, "/v1/videos/generations", "/v1/check/image", "/v1/check/video")
PAGES = ("/health", "/health/live", "/version", "/metrics", "/v1/models", "/v1/models/pocket-4step", f"{JOBS}?limit=5")
PAGES += ("/", "/docs", "/openapi.json")
FIELDS = ("prompt", "negative_prompt", "size", "width", "seed", "num_inference_steps", "guidance_scale", "model", "n")
FIELDS += ("max_sequence_length", "format", "response_format", "num_frames", "seconds", "fps", "output_compression")
FIELDS += ("extra_params", "extra_args", "image_reference", "video_reference", "input_reference", "flow_shift")
EXTRAS = ("output_type", "flow_shift", "chunked", "edge", "depth", "action", "action_mode", "domain_name", "resolution")
EXTRAS += ("condition_video_latent_indexes", "use_guardrails", "enable_audio")
ODD_TEXTS = ("", " ", "\0", "\x1b[2J\r\n", "\ud800", "\u202e\U0001f697", "%s{0}", "<b>'\"", "..", "0x0", "1e999", "²x²")
ODD_TEXTS += ("-1", "9" * 5000, "x" * 50_000)
ODD_VALUES = (*ODD_TEXTS, None, True, -1, 0, 0.5, 2**63, 2**64, 10**400, 1e308, float("nan"), float("inf"), [], [[]])
ODD_VALUES += ({}, {"": None}, [None] * 1000, {"content": FRAME[:99], "format": "base64"}, {"content": 1, "format": []})
ODD_VALUES += ({"image_url": "data:"}, {"control": "AAAA"})
NOT_JSON = (b"", b"{", b"[]", b"null", b"\xff\xfe\0", b'{"prompt": "a"}}', b"{'prompt': 1}", b"[" * 20_000)
NOT_JSON += (b'{"prompt":' * 2000 + b"1" + b"}" * 2000, b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}")
HEADERS = ("Accept", "Accept-Encoding", "Content-Type", "Content-Encoding", "Cookie", "Host", "Origin", "Range")
HEADERS += ("Sec-Fetch-Site", "If-Range", "If-None-Match", "Idempotency-Key", "X-Request-Id", "Forwarded", "Expect")
HEADERS += ("X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Forwarded-Prefix", "Authorization")
HEADER_VALUES = ("", "\xff\xfe", "\x1b[2J", "a" * 300, "a" * 30_000, "[", "http://[", "//", ":", ",;=", '"', "%s{0}")
HEADER_VALUES += ("null", "bytes=9-1", "bytes=-0", "bytes=0-0,2-3", "bytes=" + "9" * 5000 + "-", "multipart/form-data")


class Reply(NamedTuple):
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


class WrongReplyError(Exception):
    """Ends an action whose reply was not what it should be."""


class Visitor:
    """One client, on a connection that it keeps for as long as the server does."""

    def __init__(self, port: int, key: str, rng: random.Random) -> None:
        self.statuses: Counter[str] = Counter()
        self.actions: Counter[str] = Counter()
        self.wrong: list[str] = []
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=REPLY_SECONDS)
        self._headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        self._rng = rng
        self._file = "/v1/images/none/content"  # the route of the last image that it has had made

    def do(self, kind: str) -> None:
        self.actions[kind] += 1
        try:
            getattr(self, kind)()
        except WrongReplyError as error:
            self.wrong.append(f"{kind}: {error}")

    def close(self) -> None:
        self._connection.close()

    def _send(
        self, method: str, route: str, expected: Container[int], body: Any = None, headers: dict[str, str] | None = None
    ) -> Reply:
        """Send a request, with a `body` of bytes or for JSON. Raises WrongReplyError for an unexpected status."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()

        def wrong(outcome: str) -> WrongReplyError:
            return WrongReplyError(f"{method} {excerpt(route)} with {quote(body)} and {quote(headers)}: {outcome}")

        try:
            self._connection.request(method, route, data, self._headers | (headers or {}))
            response = self._connection.getresponse()
            reply = Reply(response.headers, response.read())
        except (OSError, http.client.HTTPException) as error:
            self.statuses["no reply"] += 1
            self.close()
            raise wrong(repr(error)) from None
        self.statuses[str(response.status)] += 1
        if response.status not in expected:
            self.close()
            raise wrong(f"{response.status} {excerpt(reply.body)}")
        if response.status in REFUSED and len(reply.body) > LONGEST_REFUSAL:
            raise wrong(f"a refusal of {len(reply.body):,} bytes")
        return reply

    def _post(self, route: str, expected: Container[int], body: Any, headers: dict[str, str] | None = None) -> None:
        """Send a POST that might be valid, and delete any job that it makes."""
        reply = self._send("POST", route, expected, body, headers)
        if route == JOBS and reply.body.startswith(b"{") and "id" in reply.json():
            self._send("DELETE", f"{JOBS}/{reply.json()['id']}", [200])

    def _seed(self) -> int:
        return self._rng.randrange(2**32)

    def _word(self) -> str:
        """Draw a text that no request has had before, which would leak if it became a label or a cache's key."""
        return self._rng.randbytes(8).hex()

    def _good_body(self, route: str) -> dict[str, Any]:
        return image_request(self._seed()) if "image" in route else clip_request(self._seed())

    def _download(self, route: str) -> None:
        """Fetch a file whole, by HEAD and in part, and compare the three."""
        whole = self._send("GET", route, [200]).body
        if self._send("HEAD", route, [200]).headers["content-length"] != str(len(whole)):
            raise WrongReplyError(f"HEAD {route} gives another length than GET")
        start = self._rng.randrange(len(whole))
        if self._send("GET", route, [206], headers={"Range": f"bytes={start}-"}).body != whole[start:]:
            raise WrongReplyError(f"{route} gives other bytes from {start} on")
        self._send("GET", route, [416], headers={"Range": f"bytes={len(whole)}-"})

    def _collect(self, job: dict[str, Any]) -> None:
        """Wait for a job, and download its clip. Half of them are left on the server."""
        route = f"{JOBS}/{job['id']}"
        deadline = time.monotonic() + REPLY_SECONDS
        while job["status"] in ("queued", "in_progress") and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            job = self._send("GET", route, [200]).json()
        self._download(f"{route}/content")
        if self._rng.random() < 0.5:
            self._send("DELETE", route, [200])

    # Good requests.

    def image(self) -> None:
        reply = self._send("POST", IMAGES, [200], image_request(self._seed()))
        url = urlsplit(reply.json()["data"][0]["url"])
        self._file = f"{url.path}?{url.query}"
        self._download(self._file)
        self._send("GET", f"/v1/receipts/{reply.headers['x-receipt-id']}", [200])

    def clip(self) -> None:
        form, content_type = urllib3.encode_multipart_formdata(clip_request(self._seed()))
        if self._send("POST", SYNC, [200], form, {"Content-Type": content_type}).body[4:8] != b"ftyp":
            raise WrongReplyError("the reply is no MP4")

    def job(self) -> None:
        self._collect(self._send("POST", JOBS, [202], clip_request(self._seed())).json())

    def keyed_job(self) -> None:
        body = clip_request(self._seed())
        key = {"Idempotency-Key": self._word()}
        job = self._send("POST", JOBS, [202], body, key).json()
        if self._send("POST", JOBS, [202], body, key).json()["id"] != job["id"]:
            raise WrongReplyError("one key has made two jobs")
        self._send("POST", JOBS, [422], body | {"prompt": "another car"}, key)
        self._collect(job)

    def deleted_job(self) -> None:
        job = self._send("POST", JOBS, [202], clip_request(self._seed())).json()
        route = f"{JOBS}/{job['id']}"
        time.sleep(self._rng.uniform(0, 0.1))
        self._send("DELETE", route, [200])
        self._send(self._rng.choice(["GET", "DELETE"]), route, [404])

    def look(self) -> None:
        accept = self._rng.choice(["*/*", "text/plain", "text/html", "application/json"])
        self._send("GET", self._rng.choice(PAGES), [200], headers={"Accept": accept})

    # Bad ones.

    def hang_up(self) -> None:
        """Close the connection in mid-upload, or while the request waits or runs."""
        route = self._rng.choice([IMAGES, SYNC])
        body = json.dumps(self._good_body(route)).encode()
        sent = self._rng.choice([len(body), self._rng.randrange(len(body))])
        self.statuses["hung up"] += 1
        with contextlib.closing(self._connection):
            self._connection.request("POST", route, body[:sent], self._headers | {"Content-Length": str(len(body))})
            time.sleep(self._rng.uniform(0, 0.1))

    def unknown_route(self) -> None:
        name = self._word() + quote_url(self._rng.choice(ODD_TEXTS)[:2000], errors="surrogatepass")
        shapes = ("/{}", "/v1/{}", "/docs/{}", "/v1/models/{}", "/v1/receipts/{}", "/v1/images/{}/content")
        route = self._rng.choice([*shapes, JOBS + "/{}", JOBS + "/{}/content"]).format(name)
        self._send(self._rng.choice(["GET", "HEAD", "DELETE", "POST"]), route, [404, 405])

    def wrong_method(self) -> None:
        method = self._rng.choice(["PUT", "PATCH", "OPTIONS", "TRACE", f"X{self._word().upper()}"])
        self._send(method, self._rng.choice(POSTS + PAGES), REFUSED)

    def wrong_key(self) -> None:
        header = self._rng.choice(["", "Bearer", "Bearer \xff", f"Bearer {self._word()}", f"Basic {self._word()}"])
        route = self._rng.choice(POSTS)
        self._send("POST", route, [401], self._good_body(route), {"Authorization": header})

    def bad_field(self) -> None:
        body = clip_request(self._seed()) | self._rng.choice(BAD_FIELDS)
        self._send("POST", self._rng.choice([SYNC, JOBS]), [400, 422], body)

    def malformed_json(self) -> None:
        route = self._rng.choice(POSTS)
        whole = json.dumps(self._good_body(route)).encode()
        cut = whole[: self._rng.randrange(len(whole))]
        self._send("POST", route, REFUSED, self._rng.choice([*NOT_JSON, cut, self._rng.randbytes(200)]))

    def malformed_form(self) -> None:
        text = self._rng.choice(ODD_TEXTS).encode(errors="surrogatepass")
        part = self._rng.choice([text, (self._word(), text), (self._word(), self._rng.randbytes(2000))])
        form, content_type = urllib3.encode_multipart_formdata(
            {"prompt": "a car", self._rng.choice(FIELDS): part}, self._word()
        )
        place = self._rng.randrange(len(form))
        damaged = [form, form[:place], form[place:], form[:place] + self._rng.randbytes(4) + form[place:]]
        self._post(self._rng.choice(POSTS), NOT_A_FAULT, self._rng.choice(damaged), {"Content-Type": content_type})

    def odd_value(self) -> None:
        value = self._rng.choice(ODD_VALUES)
        field = {self._rng.choice([*FIELDS, self._word()]): value}
        extra = {"extra_params": {self._rng.choice([*EXTRAS, self._word()]): value}}
        route = self._rng.choice(POSTS)
        self._post(route, NOT_A_FAULT, self._good_body(route) | self._rng.choice([field, field, extra]))

    def odd_header(self) -> None:
        header = {self._rng.choice(HEADERS): self._rng.choice([*HEADER_VALUES, self._word()])}
        route = self._rng.choice([*PAGES, *[self._file] * 5, IMAGES, JOBS])
        if route in POSTS:
            self._post(route, NOT_A_FAULT, self._good_body(route), header)
        else:
            self._send("GET", route, NOT_A_FAULT, headers=header)

    def odd_query(self) -> None:
        value = quote_url(self._rng.choice(ODD_TEXTS)[:5000], errors="surrogatepass")
        starts = [f"{JOBS}?limit=", f"{JOBS}?limit=5&after=", f"{JOBS}?limit=5&order=", f"{self._file}&i="]
        self._send("GET", self._rng.choice(starts) + value, NOT_A_FAULT)

    def huge(self) -> None:
        large = "x" * (2 << 20)
        many = dict.fromkeys((f"key{number}" for number in range(40_000)), 0)
        fields = self._rng.choice([{large: 1}, {"size": large}, {"prompt": large}, {"extra_params": many}, many])
        self._send("POST", self._rng.choice(POSTS), REFUSED, {"prompt": "a car"} | fields)
