import math

import numpy as np

EDITS = {"STEPS": 2, "GPUS": 6, "GPU_GB": 141}


def count_ranks(keys):
    return math.prod(np.prod(size) for key, size in keys.items() if key.endswith("_size"))


def test_claims(notebook):
    assert "no negative pass" in notebook.text("except vg.ConfigError")

    alone = notebook.value("alone")
    clips = notebook.value("clips")
    assert len(clips) == 6 and all(np.abs(clip.astype(int) - alone).max() <= 1 for clip in clips.values())
    assert notebook.value("{run.receipt['runtime']['ranks'] for run in runs.values()}") == {2}

    schemes = notebook.value("schemes")
    sent = notebook.value("sent")
    predicted = {str(layout.keys): layout.traffic for layout in notebook.value("predicted")}
    assert len(sent) == 5 and sent == {name: predicted[str(keys)] for name, keys in schemes.items()}
    assert min(sent, key=sent.get) == "cfg"

    weights = notebook.value("weights")
    assert round(weights.pop("tp") / weights["cfg"], 1) == 0.6  # half of the heads, and two thirds of the MLP
    assert len(set(weights.values())) == 1

    options = notebook.value("options")
    assert {layout.memory < 80e9 for layout in options} == {True, False}
    assert all(("tp_size" in layout.keys) == (layout.memory < 80e9) for layout in options)
    assert {count_ranks(layout.keys) for layout in options} == {8}
    assert options == sorted(options, key=lambda layout: layout.traffic)
