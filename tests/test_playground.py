"""The playground from Python. tests/test_playground_in_browser.py works it as a reader does."""

import io
import shutil
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

import visualgen as vg
from tests.helpers import FIRST_FRAME, file_bytes, wait_until
from visualgen.notebook import Playground
from visualgen.notebook.form_code import as_curl
from visualgen.notebook.form_requests import FormRequest

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


@pytest.fixture
def playground(student_server, tmp_path, monkeypatch):
    folder = tmp_path / 'my "project"; it\'s $(one)'
    folder.mkdir()
    monkeypatch.chdir(folder)
    with closing(Playground(vg.Client(student_server.url), "a red car drives right")) as form:
        yield form


def run_shell(script, folder):
    return subprocess.run(["sh", "-c", script], cwd=folder, capture_output=True, text=True)


@needs_curl
def test_both_copied_forms_give_the_playgrounds_clip_whatever_the_text(playground, tmp_path):
    playground.prompt.value = '@the car; it\'s "$(jumping)" {curl} `<b>`\\ \xe9'
    playground.seed.value = 3
    playground.upload.choose('../a "frame"; <i>.webp', file_bytes(Image.open(FIRST_FRAME), "WEBP"))
    assert playground.first_frame.path.parent == Path("outputs/uploads").absolute()
    assert Image.open(playground.first_frame.path).format == "PNG"  # trtllm-serve reads no WebP
    playground.generate.click()
    wanted = playground.wait().data
    assert "<b>" not in playground.output.value and "<i>" not in playground.first_frame.preview.value
    for command in ([sys.executable, "-c", playground.python.value], ["sh", "-c", playground.curl.value]):
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        assert (tmp_path / "clip.mp4").read_bytes() == wanted
        (tmp_path / "clip.mp4").unlink()
    playground.kind.value = "Image"
    playground.generate.click()
    assert run_shell(playground.curl.value, tmp_path).returncode == 0
    assert (tmp_path / "image.png").read_bytes() == playground.wait().data
    assert not list(tmp_path.glob("*.part"))


@needs_curl
def test_a_failed_curl_leaves_the_shell_open(student_server, tmp_path):
    script = as_curl(student_server.url, FormRequest("a decapitated man", 0, "video"), keyed=False)
    assert run_shell(f"{script}echo status $?", tmp_path).stdout == "status 1\n"


def test_an_error_is_shown_as_text_and_the_form_works_again(playground):
    playground.prompt.value = "a decapitated man"
    playground.generate.click()
    assert playground.wait() is None and "&#x27;decapitated&#x27;" in playground.status.value
    playground.prompt.value = "a car"
    playground.kind.value = "Image"
    playground.generate.click()
    assert playground.wait().pixels.shape == (64, 96, 3)


def test_two_uploads_of_one_name_are_both_kept(playground):
    paths = []
    for colour in ("red", "blue"):
        playground.upload.choose("image.jpg", file_bytes(Image.new("RGB", (96, 64), colour), "JPEG"))
        paths.append(playground.first_frame.path)
    assert [Image.open(io.BytesIO(path.read_bytes())).getpixel((0, 0))[0] > 200 for path in paths] == [True, False]


def test_a_program_sets_and_reads_the_upload_as_in_release_1(playground):
    data = FIRST_FRAME.read_bytes()
    playground.upload.value = ({"name": "car.png", "type": "image/png", "size": 0, "content": data},)
    playground.generate.click()
    wanted = playground.client.submit(playground.prompt.value, image=FIRST_FRAME, seed=0).result()
    assert playground.wait().data == wanted.data

    with pytest.raises(vg.RequestError):
        playground.upload.value = ({"name": "notes.png", "content": b"not a picture"},)
    assert playground.upload.value[0]["name"] == "car.png"

    playground.upload.value = ()
    playground.generate.click()
    assert playground.wait().data != wanted.data

    playground.upload.choose("mine.png", data)
    assert playground.upload.value[0].content.tobytes() == data
    playground.remove.click()
    assert playground.upload.value == () and playground.first_frame.path is None


def test_no_clip_is_made_from_part_of_an_upload(playground):
    def send(buffers=(), **message):
        playground.upload._handle_custom_msg(message, buffers)

    data = FIRST_FRAME.read_bytes()
    send(event="start", name="car.png", size=len(data))
    send([data[:100]], event="piece")
    playground.generate.click()
    assert playground.wait() is None and "still uploading" in playground.status.value
    send(event="end")
    assert playground.first_frame.path is None and "only part of it arrived" in playground.first_frame.message.value


def test_a_seed_that_the_form_cannot_hold_is_refused(playground):
    with pytest.raises(vg.RequestError, match=r"from 0 to 9007199254740991 \(got -1\)"):
        Playground(playground.client, seed=-1)
    assert not playground.generate.disabled


def test_running_a_cell_again_closes_its_form_and_no_other(student_server, monkeypatch):
    def run_cell(cell, run):
        shell = SimpleNamespace(parent_header={"metadata": {"cellId": cell}, "header": {"msg_id": run}})
        monkeypatch.setattr("visualgen.notebook.playground.get_ipython", lambda: shell)
        return Playground(vg.Client(student_server.url))

    forms = [run_cell("a", "1"), run_cell("b", "2"), run_cell("a", "3"), run_cell("a", "3")]
    closed = [form.generate.disabled for form in forms]
    for form in forms:
        form.close()
    assert closed == [True, False, False, False]


def test_closing_ends_the_threads_and_the_job(playground):
    before = {job.id for job in playground.client.jobs()}
    playground.generate.click()
    playground.close()
    wait_until(lambda: not any(thread.name.startswith("playground") for thread in threading.enumerate()))
    assert {job.id for job in playground.client.jobs()} <= before
    assert playground.generate.disabled and "closed" in playground.notice.value
