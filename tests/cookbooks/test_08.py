import math
import re
from fractions import Fraction

import pytest

from visualgen.media.compare import psnr

EDITS = {
    "QUERY": (0, 7, 11),
    "METHODS": {
        "nothing skipped": {"algorithm": "skip_softmax", "threshold_scale_factor": 0},
        "most skipped": {"algorithm": "vsa", "vsa_sparsity": 0.9},
    },
    "THRESHOLDS": [0.001, 5],
    "PICTURES": 1,
}


def check_sparse_attention(notebook):
    dense = notebook.value("dense.video")
    assert dense.shape[1] == 17
    for name in ("vsa", "sol_attn", "skip_softmax"):
        clip, kept = notebook.value(f"recordings[{name!r}]")
        assert kept.shape[2:] == (5, 8, 12) and 0 < kept.mean() < 1
        assert 0 < clip.receipt["skipped"]["attention"] < 1
        assert psnr(clip.video, dense) > 20
    assert "no VSA gates" in str(notebook.value("recordings['vsa'].output.receipt['warnings']"))
    assert notebook.text("recordings = {}").count("no VSA gates") == 1


def check_caches(notebook):
    cached = notebook.value("cached")
    references = notebook.value("references")
    gains = notebook.value("gains")
    assert [each.receipt["request"]["num_inference_steps"] for each in references] == [35] * 3
    rows = iter(re.findall(r"against ([\d.]+) dB in (\d+) plain", notebook.text("gains = {}")))
    work = {}
    for name, outputs in cached.items():
        for output, reference, gain in zip(outputs, references, gains[name], strict=True):
            skipped = output.receipt["skipped"]
            rivals_level, rivals_steps = next(rows)
            work[name] = math.ceil(35 * (1 - Fraction(skipped["blocks"], skipped["of_blocks"])))
            assert int(rivals_steps) == work[name] < 35
            assert gain == pytest.approx(psnr(output.image, reference.image) - float(rivals_level), abs=0.051)
    assert work["TeaCache 0.1"] > work["TeaCache 0.4"]
    assert max(gains["Cache-DiT defaults"]) < -5
    assert min(gains["TeaCache 0.4"]) < 0 < max(gains["TeaCache 0.4"])

    # A cached step of Cache-DiT still runs one block of the five.
    defaults = cached["Cache-DiT defaults"][0].receipt["skipped"]
    assert defaults["blocks"] == 4 * sum(map(len, defaults["steps"].values()))
    assert min(defaults["steps"]["prompt"]) == 5
    assert max(cached["Cache-DiT tuned"][0].receipt["skipped"]["steps"]["prompt"]) < 34


def test_claims(notebook):
    check_sparse_attention(notebook)
    assert "--fit teacache" in notebook.text("except vg.ConfigError")
    check_caches(notebook)
    receipt = notebook.value("receipt")
    assert receipt["skipped"]["blocks"] == 0 and "can skip nothing" in receipt["warnings"][0]
    assert "can skip nothing" in notebook.text("pocket-4step")
