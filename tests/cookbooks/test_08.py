import math
import re

from visualgen.media.compare import psnr

EDITS = {
    "QUERY": (0, 7, 11),
    "METHODS": {
        "nothing skipped": {"algorithm": "skip_softmax", "threshold_scale_factor": 0},
        "most skipped": {"algorithm": "vsa", "vsa_sparsity": 0.9},
    },
    "THRESHOLDS": [0.001, 5],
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
    pairs = notebook.value("pairs")
    full = notebook.value("full")
    assert full.receipt["request"]["num_inference_steps"] == 35
    margins = {}
    rivals_steps = {}
    for name, (output, rival) in pairs.items():
        skipped = output.receipt["skipped"]
        steps = rival.receipt["request"]["num_inference_steps"]
        assert steps == math.ceil(35 * (1 - skipped["blocks"] / skipped["of_blocks"]) - 1e-9) < 35
        assert rival.receipt["skipped"]["blocks"] == 0
        rivals_steps[name] = steps
        margins[name] = psnr(output.image, full.image) - psnr(rival.image, full.image)
    assert rivals_steps["TeaCache 0.1"] > rivals_steps["TeaCache 0.2"] > rivals_steps["TeaCache 0.4"]
    assert margins["Cache-DiT defaults"] < -5

    verdicts = re.findall(r"^(.*?) +[\d.]+ dB, .*: the cache (.*)$", notebook.text("verdict ="), re.MULTILINE)
    assert dict(verdicts) == {name: "wins" if margin > 0 else "does not win" for name, margin in margins.items()}

    # A cached step of Cache-DiT still runs one block of the five.
    defaults = pairs["Cache-DiT defaults"][0].receipt["skipped"]
    assert defaults["blocks"] == 4 * sum(map(len, defaults["steps"].values()))
    assert min(defaults["steps"]["prompt"]) == 5
    assert max(pairs["Cache-DiT tuned"][0].receipt["skipped"]["steps"]["prompt"]) < 34


def test_claims(notebook):
    check_sparse_attention(notebook)
    assert "--fit teacache" in notebook.text("except vg.ConfigError")
    check_caches(notebook)
    receipt = notebook.value("receipt")
    assert receipt["skipped"]["blocks"] == 0 and "can skip nothing" in receipt["warnings"][0]
    assert "can skip nothing" in notebook.text("pocket-4step")
