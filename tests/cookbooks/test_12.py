import numpy as np

from visualgen.media.video import decode_video
from visualgen.pocket.omni import find_thuds, track
from visualgen.pocket.omni.tracking import find_landings

EDITS = {"SECONDS": 1, "PIECES": 1, "START_PROMPT": "a green truck reverses at night"}


def speeds(frames, length):
    return np.array(
        [track(frames[start : start + length + 1]).speed for start in range(0, len(frames) - length, length)]
    )


def test_claims(notebook):
    start = track(notebook.value("start.frames"))
    assert (start.subject, start.colour, start.time) == ("car", "red", "sunset") and start.speed > 0.5
    chained, extended = (np.abs(speeds(notebook.value(name), 16) - start.speed) for name in ("chained", "extended"))
    assert chained.max() > 0.5 and extended.max() < 0.3
    assert abs(track(decode_video(notebook.value("reply.content"))).speed - start.speed) < 0.3
    assert not notebook.value("piece.receipt['warnings'] + longer.receipt['warnings']")
    assert all(seam["change"] < 2 * seam["usual"] for seam in notebook.value("longer.receipt['seams']"))
    assert notebook.value("seams") == [17, 29, 41, 53, 65] and notebook.value("len(extended)") == 77

    rows = track(notebook.value("hops.frames")).rows
    landings = find_landings(np.quantile(rows, 0.9) - rows)
    thuds = find_thuds(*notebook.value("hops.audio, hops.sample_rate"))
    assert len(landings) >= 3 and len(thuds) >= 3
    assert all(min(abs(thud - frame) for frame in landings) <= 2 for thud in thuds if 5 < thud < len(rows) - 2)
    assert (notebook.folder / "outputs/with_sound.mp4").read_bytes() == notebook.value("hops.data")
