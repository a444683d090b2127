"""HEAD and Range on stored results."""

import asyncio
import os

import psutil
import pytest
import requests

from tests.helpers import wait_until
from tests.server.stub import first_image
from visualgen.server.downloads import file_reply
from visualgen.server.storage import StoredResult


@pytest.fixture(params=["clip", "image"])
def url(request, server):
    if request.param == "image":
        return first_image(server.post("/v1/images/generations"))["url"]
    job = server.post("/v1/videos").json()["id"]
    wait_until(lambda: server.get(f"/v1/videos/{job}").json()["status"] == "completed")
    return f"{server.url}/v1/videos/{job}/content"


def test_head_and_ranges_agree_with_the_whole_file(server, url):
    whole = requests.get(url)
    size = len(whole.content)
    head = requests.head(url)
    assert (head.status_code, head.content, head.headers["accept-ranges"]) == (200, b"", "bytes")
    for name in ("content-length", "content-type", "etag", "last-modified", "x-receipt-id"):
        assert head.headers[name] == whole.headers[name]

    for asked, start, stop in [("0-9", 0, 10), ("100-", 100, size), ("-7", size - 7, size), ("5-99999999", 5, size)]:
        part = requests.get(url, headers={"Range": f"bytes={asked}"})
        assert (part.status_code, part.content) == (206, whole.content[start:stop])
        assert part.headers["content-range"] == f"bytes {start}-{stop - 1}/{size}"
    for tag, wanted in [(whole.headers["etag"], whole.content[9:]), ('"another"', whole.content)]:
        assert requests.get(url, headers={"Range": "bytes=9-", "If-Range": tag}).content == wanted

    beyond = requests.get(url, headers={"Range": f"bytes={size}-"})
    assert (beyond.status_code, beyond.headers["content-range"]) == (416, f"bytes */{size}")
    assert f"outside the file's {size} bytes" in beyond.json()["message"]
    assert requests.get(url, headers={"Range": "frames=1-2"}).content == whole.content
    for asked in ("bytes=9-1", "bytes=a-b", "bytes=" + "9" * 5000 + "-"):
        assert requests.get(url, headers={"Range": asked}).json()["message"].startswith("Range must look like")
    process = psutil.Process(server.process.pid)
    wait_until(lambda: not [file for file in process.open_files() if "/files/" in file.path], 10)


def test_head_has_the_status_that_get_would_have(server, denoising):
    job = server.post("/v1/videos", prompt=denoising.prompt).json()["id"]
    assert requests.head(f"{server.url}/v1/videos/{job}/content").status_code == 400
    assert requests.head(f"{server.url}/v1/videos/video_0/content").status_code == 404


@pytest.mark.parametrize(("headers", "start"), [([], 0), ([(b"range", b"bytes=5-")], 5)])
def test_a_file_that_is_deleted_before_its_first_byte_is_sent_arrives_whole(tmp_path, headers, start):
    data = os.urandom(3_000_000)
    path = tmp_path / "clip.mp4"
    path.write_bytes(data)
    reply = file_reply(StoredResult(path, {"id": "r", "seconds": {}}), as_attachment=True)
    path.unlink()
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    asyncio.run(reply({"type": "http", "method": "GET", "headers": headers}, lambda: asyncio.Event().wait(), send))
    assert b"".join(sent) == data[start:]
