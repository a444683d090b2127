import numpy as np

from tests.helpers import ROOT
from visualgen.media.video import decode_video
from visualgen.pocket.omni import track

EDITS = {"LOOKS": ["in fog"], "CLIP": str(ROOT / "assets/gallery/drive.gif")}


def test_claims(notebook):
    source = track(notebook.value("source"))
    assert (source.colour, source.time) == ("red", "day")
    assert decode_video(notebook.value("reply.content")).shape == (17, 64, 192, 3)
    assert "supply a clip" in notebook.text('control="depth"')
    for clips in notebook.value(
        "{name: [(c.frames, c.receipt) for c in clips] for name, clips in made.items()}"
    ).values():
        for (frames, receipt), time in zip(clips, ("day", "sunset", "night"), strict=True):
            seen = track(frames)
            assert (seen.colour, seen.time) == ("blue", time) and not receipt["warnings"]
            assert np.hypot(seen.columns - source.columns, seen.rows - source.rows).mean() < 2
    assert np.abs(track(notebook.value("free.frames")).columns - source.columns).max() > 5

    zero, *hinted, _ = (np.abs(track(f).columns - source.columns).mean() for f in notebook.value("guided").values())
    assert zero > 4 and max(hinted) < 2
