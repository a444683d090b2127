"""`Idempotency-Key`, which lets a client repeat a job's creation when the reply was lost, and get no second job."""

import hashlib
import json
import re
import sqlite3
from typing import Any, NamedTuple

from starlette.datastructures import Headers

from visualgen.errors import RequestError, quote
from visualgen.request.params import MediaRef
from visualgen.server.outputs import accepts_only_mp4

KEY_HEADER = "Idempotency-Key"
REPLAYED_HEADER = "Idempotent-Replayed"
MAX_KEY_LENGTH = 255
# A key counts only while its job exists: a server that does not know the keys may have deleted that.
SELECT_KEY = "SELECT job_id, request FROM job_keys JOIN jobs ON id = job_id WHERE key = ?"


class JobKey(NamedTuple):
    key: str
    request: str  # a digest of what was asked for


def read_key(headers: Headers) -> str | None:
    key = headers.get(KEY_HEADER)
    if key is not None and not re.fullmatch(f"[ -~]{{1,{MAX_KEY_LENGTH}}}", key):
        raise RequestError(f"{KEY_HEADER} must be 1 to {MAX_KEY_LENGTH} printable ASCII characters (got {quote(key)})")
    return key


def digest_request(fields: dict[str, Any], accept: str) -> str:
    """Sum up a request. The order of its fields does not count, nor a form's boundary, which is new on each try."""

    def digest_upload(upload: MediaRef) -> str:
        assert isinstance(upload.content, bytes)
        return hashlib.sha256(upload.content).hexdigest()

    given = {name: value for name, value in fields.items() if value is not None}  # null means absent
    text = json.dumps([given, accepts_only_mp4(accept)], sort_keys=True, default=digest_upload)
    return hashlib.sha256(text.encode()).hexdigest()


def find_keyed_job(connection: sqlite3.Connection, key: JobKey) -> str | None:
    """Return the id of the job that was created with this key, or raise a 422 if that was for another request."""
    row = connection.execute(SELECT_KEY, (key.key,)).fetchone()
    if row is None:
        return None
    if row["request"] != key.request:
        raise RequestError(
            f"{KEY_HEADER} {quote(key.key)} was sent before with another request, which made {row['job_id']}: "
            "give each job a key of its own",
            status=422,
        )
    return row["job_id"]


def insert_key(connection: sqlite3.Connection, key: JobKey, job_id: str) -> None:
    connection.execute("REPLACE INTO job_keys (key, request, job_id) VALUES (?, ?, ?)", (key.key, key.request, job_id))
