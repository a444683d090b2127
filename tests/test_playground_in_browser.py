"""Notebook 07 in Chromium and JupyterLab, whose limits are left at their defaults. All tests share one kernel."""

import base64
import io
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
from jupyter_client import BlockingKernelClient
from PIL import ExifTags, Image

from tests.browser import needs_browser, open_browser
from tests.helpers import FIRST_FRAME, ROOT, file_bytes, wait_until
from visualgen.media.formats import decode

pytestmark = [pytest.mark.slow, needs_browser]

NOTEBOOK = "cookbooks/07_playground.ipynb"
PLAIN_HOST = "lab.test"  # the browser maps it to loopback, but does not trust it as it does localhost
THREADS = "sorted(t.name for t in __import__('threading').enumerate() if t.name.startswith('playground'))"


def expect(locator):
    from playwright import sync_api

    return sync_api.expect(locator)


class Form:
    """The playground on one page."""

    def __init__(self, page):
        self.page = page
        self.box = page.locator(".widget-vbox").first
        self.preview = self.box.get_by_alt_text("The first frame")

    def button(self, name):
        return self.box.get_by_role("button", name=name)

    def says(self, text):
        expect(self.box.get_by_text(text)).to_be_visible()

    def run_cell(self, piece):
        """Run the cell whose source holds `piece`, and wait until it has ended."""
        cell = self.page.locator(".jp-CodeCell", has=self.page.locator(".jp-InputArea-editor", has_text=piece)).first
        number = cell.locator(".jp-InputPrompt")
        before = number.text_content()
        number.click()
        self.page.keyboard.press("Control+Enter")
        expect(number).to_have_text(re.compile(rf"^(?!{re.escape(before)})\[\d+\]:"))

    def fill(self, prompt, kind="Clip"):
        self.box.get_by_label("Make").select_option(kind)
        self.box.get_by_label("Prompt").fill(prompt)
        self.shows_code(f"client.{'video' if kind == 'Clip' else 'image'}({prompt!r}")

    def shows_code(self, text):
        expect(self.code_box("Python")).to_have_value(re.compile(re.escape(text)))

    def upload(self, path):
        with self.page.expect_file_chooser() as chooser:
            self.button("Upload first frame").click()
        chooser.value.set_files(path)

    def start(self):
        """Press Generate, and return once the server is at work."""
        self.button("Generate").click()
        self.says("Generating")

    def make_clip(self):
        self.start()
        self.says("Done, with seed 0")
        return data_of(self.box.locator("video"))

    def press_copy(self, language):
        """Press the button, and return the line under it."""
        button = self.button(f"Copy as {language}")
        button.click()
        return button.locator("+ [role=status]")

    def copy(self, language):
        expect(self.press_copy(language)).to_have_text("Copied")
        assert self.clipboard() == self.code_box(language).input_value()
        return self.clipboard()

    def code_box(self, language):
        return self.box.locator("textarea").nth({"Python": 2, "curl": 3}[language])

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")


@dataclass
class Lab:
    folder: Path
    port: int
    token: str
    process: subprocess.Popen

    def url(self, host="127.0.0.1", workspace="first"):
        return f"http://{host}:{self.port}/lab/workspaces/{workspace}/tree/{NOTEBOOK}?token={self.token}"

    def answers(self):
        try:
            return requests.get(f"http://127.0.0.1:{self.port}/api").ok
        except requests.ConnectionError:
            return False

    def value(self, expression):
        """The repr of an expression in the notebook's kernel."""
        kernel = BlockingKernelClient()
        kernel.load_connection_file(next((self.folder / "JUPYTER_RUNTIME_DIR").glob("kernel-*.json")))
        kernel.start_channels(iopub=False, stdin=False, hb=False, control=False)
        try:
            reply = kernel.execute("", silent=True, user_expressions={"it": expression}, reply=True, timeout=120)
        finally:
            kernel.stop_channels()
        return reply["content"]["user_expressions"]["it"]["data"]["text/plain"]

    def kill_server(self):
        """End the server that the kernel started, as running out of memory would."""
        children = psutil.Process(self.process.pid).children(recursive=True)
        running = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
        (server,) = (child for child in running if "--tied_to_stdin" in child.cmdline())
        server.kill()


def data_of(element):
    return base64.b64decode(element.get_attribute("src").partition(",")[2])


def run_shell(script, folder):
    return subprocess.run(["bash", "-c", script], cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    (folder / "cookbooks").mkdir()
    shutil.copy(ROOT / NOTEBOOK, folder / NOTEBOOK)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    token = secrets.token_hex()
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}"]
    flags += [f"--ServerApp.local_hostnames={PLAIN_HOST}"]
    flags += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]  # these two and the next go online
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    private = {name: str(folder / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")}
    command = [Path(sys.executable).with_name("jupyter-lab"), *flags]
    with subprocess.Popen(command, cwd=folder, env=os.environ | private) as process:
        try:
            started = Lab(folder, port, token, process)
            wait_until(started.answers)
            yield started
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def opened(lab):
    # Every other name fails to resolve, so a widget that needed a CDN would not appear.
    hosts = f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with open_browser(hosts, "--no-proxy-server", viewport={"width": 1250, "height": 2200}) as context:
        context.grant_permissions(["clipboard-read", "clipboard-write"], origin=f"http://127.0.0.1:{lab.port}")
        page = context.new_page()
        page.goto(lab.url())
        expect(page.get_by_text("Python 3 (ipykernel) | Idle")).to_be_visible()
        page.locator(".jp-toast-button", has_text="No").click()  # to Jupyter's news
        form = Form(page)
        form.run_cell("MODEL = ")
        yield form


@pytest.fixture
def form(opened, lab):
    """A new form, with its first job cancelled. The server is started only if the last test ended it."""
    opened.run_cell("start_server(")
    opened.run_cell("Playground(client")
    lab.value("playground.cancel.click(), playground.wait()")
    expect(opened.button("Generate")).to_be_enabled()
    return opened


@pytest.fixture
def photo(tmp_path):
    """As a phone held upright saves it: on its side, with a tag that says so. Upright, its top half is the red one."""
    pixels = np.random.default_rng(0).integers(0, 90, (3024, 4032, 3), dtype=np.uint8)
    pixels[:, :2016, 0] += 160
    pixels[:, 2016:, 2] += 160
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / "IMG_0001.JPG"
    path.write_bytes(file_bytes(pixels, "JPEG", quality=99, exif=exif))
    assert path.stat().st_size > 13_000_000
    return path


def is_red_over_blue(pixels):
    top, bottom = (half.mean((0, 1)).argmax() for half in np.array_split(np.asarray(pixels), 2))
    return (top, bottom) == (0, 2)


def test_a_phone_photo_works_and_so_does_the_next_upload(form, lab, photo):
    form.upload(photo)
    form.says("IMG_0001.JPG, 3024x4032")
    assert is_red_over_blue(Image.open(io.BytesIO(data_of(form.preview))))
    (kept,) = (lab.folder / "cookbooks/outputs/uploads").glob("IMG_0001-*.jpg")
    assert kept.read_bytes() == photo.read_bytes()
    assert is_red_over_blue(decode(form.make_clip(), "mp4")[0])

    form.upload(FIRST_FRAME)
    form.says("red_car.png, ")
    form.shows_code("red_car-")


def test_a_file_that_cannot_be_used_is_named_and_an_upload_can_be_removed(form, tmp_path):
    form.says("up to 50 MiB")
    form.upload(FIRST_FRAME)
    form.says("red_car.png, ")
    refusals = {
        "huge.jpg": (bytes((50 << 20) + 1), "it is larger than the limit of 50 MiB"),
        "notes.png": (b"not a picture", "the file is not a recognized image"),
        "empty.png": (b"", "the file is not a recognized image"),
        "cut.png": (FIRST_FRAME.read_bytes()[:2000], "the image could not be decoded"),
    }
    for name, (data, reason) in refusals.items():
        (tmp_path / name).write_bytes(data)
        form.upload(tmp_path / name)
        form.says(f"{name} was not used: {reason}")
        form.says("red_car.png, ")

    form.button("Remove it").click()
    expect(form.preview).to_have_count(0)
    form.shows_code("sunset', seed=0)")
    form.upload(FIRST_FRAME)  # the same file again
    expect(form.preview).to_be_visible()


def test_the_copied_requests_run_elsewhere_with_the_uploaded_frame(form, tmp_path):
    """It leaves outputs/playground.png, for `make gallery`."""
    form.fill("the red car drives right")
    form.upload(FIRST_FRAME)
    form.says("red_car.png, ")
    wanted = form.make_clip()

    form.page.wait_for_function("document.querySelector('.widget-vbox video').currentTime > 0")
    form.box.locator("video").evaluate("video => { video.pause(); video.controls = false; video.currentTime = 0.5 }")
    form.page.wait_for_function("!document.querySelector('.widget-vbox video').seeking")
    area = form.box.bounding_box()
    area["height"] = form.code_box("Python").bounding_box()["y"] - area["y"]  # the code names a temporary folder
    form.page.screenshot(path=ROOT / "outputs/playground.png", clip=area)

    for command in ([sys.executable, "-c", form.copy("Python")], ["bash", "-c", form.copy("curl")]):
        subprocess.run(command, cwd=tmp_path, check=True)
        assert [path.name for path in tmp_path.iterdir()] == ["clip.mp4"]
        assert (tmp_path / "clip.mp4").read_bytes() == wanted
        (tmp_path / "clip.mp4").unlink()


@pytest.mark.parametrize(("kind", "name"), [("Clip", "clip.mp4"), ("Image", "image.png")])
def test_the_copied_curl_fails_with_the_servers_message_and_keeps_the_old_file(form, tmp_path, kind, name):
    (tmp_path / name).write_text("yesterday's")
    form.fill("a decapitated man", kind)
    result = run_shell(form.copy("curl"), tmp_path)
    assert result.returncode == 1 and "'decapitated'" in result.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "yesterday's"}


def test_copying_works_over_plain_http_or_says_that_it_did_not(form, lab):
    form.page.evaluate("navigator.clipboard.writeText('something else')")
    form.page.keyboard.press("Control+s")
    wait_until(lambda: form.page.wait_for_timeout(50) or "widget-view" in (lab.folder / NOTEBOOK).read_text())
    with form.page.context.new_page() as page:
        page.goto(lab.url(PLAIN_HOST, "second"))
        assert page.evaluate("[window.isSecureContext, !!navigator.clipboard]") == [False, False]
        plain = Form(page)
        plain.fill("a green truck drives left")
        expect(plain.press_copy("Python")).to_have_text("Copied")
        form.page.bring_to_front()
        assert form.clipboard() == plain.code_box("Python").input_value()

        page.bring_to_front()
        page.evaluate("document.execCommand = () => false")  # as a browser that forbids it answers
        expect(plain.press_copy("curl")).to_contain_text("Could not copy")


def test_running_the_cell_again_leaves_no_thread_or_job_but_spares_other_cells(form, lab):
    lab.value("(other := Playground(client))")
    form.start()
    for _ in range(2):
        form.run_cell("Playground(client")
    form.says("Generating")
    form.button("Cancel").click()
    form.says("Cancelled")
    assert lab.value("other.generate.disabled, other.close()") == "(False, None)"
    wait_until(lambda: lab.value(THREADS) == "['playground-health']")
    assert lab.value("client.jobs()") == "[]"


def test_it_says_that_the_server_has_died_in_mid_job_or_while_idle(form, lab, tmp_path):
    form.start()
    lab.kill_server()
    form.says("is not answering")
    form.says("Waiting for the server to come back")
    form.button("Cancel").click()
    form.says("Error: cannot reach")

    (tmp_path / "clip.mp4").write_text("yesterday's")
    result = run_shell(form.copy("curl"), tmp_path)
    assert result.returncode == 1 and "Failed to connect" in result.stderr
    assert (tmp_path / "clip.mp4").read_text() == "yesterday's"

    form.run_cell("start_server(")  # as the notice advises
    form.run_cell("Playground(client")
    form.says("Done, with seed 0")
    expect(form.box.get_by_role("alert")).to_have_count(0)
    lab.kill_server()
    form.says("is not answering")
