"""Which copies of its clips the client sends, and what it says of them."""

from types import SimpleNamespace

import numpy as np

from visualgen.client.transport import ServerFacts
from visualgen.client.uploads import LOSSY, pack
from visualgen.media.clips import array_as_clip, iter_frames, open_clip

OURS = SimpleNamespace(facts=ServerFacts(is_ours=True))
UPSTREAM = SimpleNamespace(facts=ServerFacts())
NOISE = np.random.default_rng(0).integers(0, 256, (19, 32, 48, 3), np.uint8)


def clips_of(frames, *roles):
    return dict.fromkeys(roles, open_clip(array_as_clip(frames), "clip"))


def test_a_large_segmentation_keeps_every_label():
    tiles = NOISE[:, :16, :32].repeat(45, axis=1).repeat(40, axis=2)
    uploads = pack(OURS, clips_of(tiles, "seg"), 24)
    assert len(uploads.files["seg"]) < tiles.nbytes / 10 and not uploads.warnings
    assert np.array_equal(np.stack(list(iter_frames(open_clip(uploads.files["seg"], "seg")))), tiles)


def test_a_second_hint_must_fit_in_text_and_the_video_need_not(monkeypatch):
    monkeypatch.setattr("visualgen.client.uploads.TEXT_ROOM", NOISE.nbytes)
    clips = clips_of(NOISE, "video", "depth", "seg")
    uploads = pack(OURS, clips, 24)
    assert uploads.files["video"] == uploads.files["seg"] == clips["seg"].data
    assert len(uploads.warnings) == 1 and uploads.warnings[0].startswith(f"the depth hint was {LOSSY}")


def test_upstream_gets_lossy_copies_and_both_are_noted():
    uploads = pack(UPSTREAM, clips_of(NOISE, "video", "seg"), 24)
    assert uploads.conversions == (LOSSY,)
    assert len(uploads.warnings) == 1 and uploads.warnings[0].startswith(f"the seg hint was {LOSSY}")
