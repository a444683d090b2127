"""Chromium plays the sound that we write, and we read what it records."""

import base64

import numpy as np
import pytest

from tests.browser import needs_browser, open_browser
from tests.media.videos import numbered, numbers_in, read
from visualgen.media.clips import iter_frames
from visualgen.media.formats import encode

pytestmark = [pytest.mark.slow, needs_browser]

PLAY = """async (text) => {
    const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
    const video = document.createElement("video");
    video.src = URL.createObjectURL(new Blob([bytes], {type: "video/mp4"}));
    await video.play();
    await new Promise((done, fail) => { video.onended = done; video.onerror = fail; });
    const sound = await new OfflineAudioContext(2, 1, 48000).decodeAudioData(bytes.buffer);
    return [video.duration, video.webkitAudioDecodedByteCount, Array.from(sound.getChannelData(1))];
}"""

RECORD = """async (mimeType) => {
    const canvas = Object.assign(document.createElement("canvas"), {width: 192, height: 128});
    const pen = canvas.getContext("2d");
    const recorder = new MediaRecorder(canvas.captureStream(), {mimeType});
    const parts = [];
    recorder.ondataavailable = (event) => parts.push(event.data);
    recorder.start(200);
    for (let number = 0; number < 40; number++) {
        for (let bit = 0; bit < 8; bit++) {
            pen.fillStyle = number >> bit & 1 ? "white" : "black";
            pen.fillRect(24 * bit, 0, 24, 128);
        }
        await new Promise((done) => setTimeout(done, number == 20 ? 500 : 60));
    }
    await new Promise((done) => { recorder.onstop = done; recorder.stop(); });
    return Array.from(new Uint8Array(await new Blob(parts).arrayBuffer()));
}"""


@pytest.fixture(scope="module")
def page():
    with open_browser("--autoplay-policy=no-user-gesture-required") as browser:
        yield browser.new_page()


def test_a_click_is_heard_at_its_sample(page):
    audio = np.zeros((2, 48000), np.float32)
    audio[1, 24000] = 0.9
    data = encode(numbered(24), "mp4", 24, audio=audio, sample_rate=48000)
    seconds, sound_bytes, heard = page.evaluate(PLAY, base64.b64encode(data).decode())
    assert seconds == pytest.approx(1, abs=0.03) and sound_bytes > 0
    assert np.abs(heard).argmax() == 24000


@pytest.mark.parametrize("kind", ["webm;codecs=vp8", "webm;codecs=vp9", "webm;codecs=h264", "webm;codecs=av1", "mp4"])
def test_a_recording_keeps_its_order_and_its_pause(page, kind):
    if not page.evaluate("kind => MediaRecorder.isTypeSupported(kind)", f"video/{kind}"):
        pytest.skip("this browser does not record it")
    clip, frames = read(bytes(page.evaluate(RECORD, f"video/{kind}")))
    numbers = numbers_in(frames)
    assert numbers == sorted(numbers) and len(set(numbers)) >= 20
    assert np.bincount(numbers).max() >= 3
    assert np.array_equal(list(iter_frames(clip, 25)), frames[25:])
