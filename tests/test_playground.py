import os
import secrets
import shutil
import socket
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
import requests

import visualgen as vg
from tests.helpers import FIRST_FRAME, ROOT, wait_until
from visualgen.notebook import Playground

BROWSER = shutil.which("google-chrome") or shutil.which("chromium")
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_both_copied_forms_give_the_playgrounds_clip_whatever_the_text(student_server, tmp_path):
    name = 'a "frame"; it\'s $(one).png'
    shutil.copy(FIRST_FRAME, tmp_path / name)
    playground = Playground(vg.Client(student_server.url), '@the car; it\'s "$(jumping)" `<b>`\\ \xe9')
    file = {
        "name": name,
        "type": "image/png",
        "size": 0,
        "content": FIRST_FRAME.read_bytes(),
        "last_modified": datetime.now(),
    }
    playground.upload.value, playground.seed.value = (file,), 3
    playground.generate.click()
    wanted = playground.wait().data
    assert "<b>" not in playground.output.value
    for command in ([sys.executable, "-c", playground.python.value], ["sh", "-c", playground.curl.value]):
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        assert (tmp_path / "clip.mp4").read_bytes() == wanted
        (tmp_path / "clip.mp4").unlink()
    playground.kind.value = "Image"
    playground.generate.click()
    subprocess.run(["sh", "-c", playground.curl.value], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "image.png").read_bytes() == playground.wait().data


def test_an_error_is_shown_as_text_and_the_form_works_again(student_server):
    playground = Playground(vg.Client(student_server.url), "a decapitated man")
    playground.generate.click()
    assert playground.wait() is None and "&#x27;decapitated&#x27;" in playground.status.value
    playground.prompt.value, playground.kind.value = "a car", "Image"
    playground.generate.click()
    assert playground.wait().pixels.shape == (64, 96, 3)


@pytest.fixture
def lab(tmp_path):
    """The URL of notebook 07 in a JupyterLab of its own."""
    (tmp_path / "cookbooks").mkdir()
    shutil.copy(ROOT / "cookbooks/07_playground.ipynb", tmp_path / "cookbooks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}"]
    flags += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    private = {name: str(tmp_path / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")}
    command = [Path(sys.executable).with_name("jupyter-lab"), *flags]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | private) as process:
        try:
            wait_until(lambda: answers(port))
            yield f"http://127.0.0.1:{port}/lab/tree/cookbooks/07_playground.ipynb?token={token}"
        finally:
            process.terminate()


def answers(port):
    try:
        return requests.get(f"http://127.0.0.1:{port}/api").ok
    except requests.ConnectionError:
        return False


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_it_works_in_jupyterlab(lab):
    """It leaves outputs/playground.png, for `make gallery`."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=240_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER, args=QUIET).new_page()
        page.set_default_timeout(240_000)
        page.set_viewport_size({"width": 1250, "height": 1440})
        page.goto(lab)
        expect(page.get_by_text("Python 3 (ipykernel) | Idle")).to_be_visible()
        page.locator(".jp-toast-button", has_text="No").click()  # to Jupyter's news
        page.locator(".jp-MarkdownCell").first.click()
        for _ in range(4):
            page.keyboard.press("Shift+Enter")
        form = page.locator(".widget-vbox").first
        generate, cancel = (form.get_by_role("button", name=name) for name in ("Generate", "Cancel"))

        form.get_by_label("Prompt").fill("the red car drives right")
        with page.expect_file_chooser() as chooser:
            form.locator(".widget-upload").click()
        chooser.value.set_files(FIRST_FRAME)
        expect(form.get_by_text("Remove red_car.png")).to_be_visible()
        generate.click()
        expect(form.get_by_text("Generating: ")).to_be_visible()
        cancel.click()
        expect(form.get_by_text("Cancelled")).to_be_visible()

        generate.click()
        expect(form.get_by_text("Done, with seed 0")).to_be_visible()
        page.wait_for_function("document.querySelector('.widget-vbox video').currentTime > 0")
        assert "image='red_car.png', seed=0" in form.locator(".widget-tab-contents textarea").first.input_value()
        form.locator("video").evaluate("video => { video.pause(); video.controls = false; video.currentTime = 0.5 }")
        page.wait_for_function("!document.querySelector('.widget-vbox video').seeking")
        page.screenshot(path=ROOT / "outputs/playground.png")
