import re

import numpy as np
import safetensors.numpy
from PIL import Image

from visualgen.pocket.omni import track

EDITS = {"GOAL": "do a wheelie"}


def travel(frames):
    columns = track(frames).columns
    return columns[-1] - columns[0]


def test_claims(notebook):
    assert abs(travel(safetensors.numpy.load(notebook.value("reply.content"))["video"]) - 20) < 2
    notebook.run("pad.buttons['Left'].click()")
    assert notebook.value("pad.pressed") == ["Jump right", "Left"]
    seen = track(notebook.value("pad.frames"))
    assert np.abs(seen.columns[[16, 32]] - seen.columns[0] - [20, 0]).max() < 3 and np.ptp(seen.rows) > 5

    after_one_chunk, at_the_end = map(float, re.findall(r"\d+\.\d", notebook.text("draw_tracks(tracks)").split("<")[0]))
    assert after_one_chunk < 2 and at_the_end < 5
    assert Image.open(notebook.folder / "outputs/drive.gif").n_frames == 49
    played, found = notebook.value("actions, found.actions")
    assert (np.square(found - played).mean(axis=0) < 0.15 * played.var(axis=0)).all()
    assert "It stopped at the flag: True" in notebook.text("It stopped")
    assert not notebook.value("predicted.receipt['warnings'] + found.receipt['warnings']")

    warning = notebook.value("wrong.receipt['warnings'][0]")
    assert "look physical" in warning and warning in notebook.rerun("catch_warnings")
    assert abs(travel(notebook.value("wrong.frames"))) < 4 and abs(travel(notebook.value("right.frames")) - 20) < 2
    assert not notebook.value("right.receipt['warnings']")
    without_stats = "client.simulate(world.picture, log, domain='pusht', units='model', seed=0).receipt['warnings']"
    assert "units" not in " ".join(notebook.value(without_stats))
