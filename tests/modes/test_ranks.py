"""Two ranks against one, in each mode."""

import numpy as np
import pytest
import torch

import visualgen as vg
from tests.helpers import QUICK, levels_apart
from tests.modes.requests import EACH_MODE, PROMPT, request
from visualgen.notebook.ranks import run_on_ranks

pytestmark = pytest.mark.slow

LAYOUTS = [
    {"cfg_size": 2},
    {"ulysses_size": 2, "parallel_vae_size": 2},
    {"ring_size": 2},
    {"attn2d_size": [1, 2]},
    {"tp_size": 2},
    {"tp_size": 2, "tp_layout": "token_sharded"},
]


def test_each_layout_matches_one_rank_in_each_mode(engines, omni):
    cases = {
        f"{mode}: {layout}": (omni[model], {"parallel_config": layout}, PROMPT, request(**keys))
        for mode, (model, keys) in EACH_MODE.items()
        for layout in LAYOUTS
    }
    alone = {mode: engines[model].generate(PROMPT, request(**keys)) for mode, (model, keys) in EACH_MODE.items()}
    for name, got in run_on_ranks(2, cases).items():
        wanted = alone[name.partition(":")[0]]
        assert got.frames.shape == wanted.video[0].shape and levels_apart(got.frames, wanted.video[0]) <= 1, name
        for ours, theirs in ((got.audio, wanted.audio), (got.action, wanted.action)):
            assert (ours is None) == (theirs is None), name
            if ours is not None:
                np.testing.assert_allclose(ours, theirs[0], atol=1e-4, err_msg=name)
        assert got.receipt["runtime"]["ranks"] == 2 and got.receipt["skipped"] == wanted.receipt["skipped"], name


def test_a_long_clip_on_ranks_that_the_api_starts(engines, omni):
    _, keys = EACH_MODE["long clip"]
    wanted = engines["base"].generate(PROMPT, request(**keys))
    steps = []
    with vg.VisualGen(omni["base"], QUICK | {"parallel_config": {"ulysses_size": 2}}, device="cpu") as engine:
        got = engine.generate(PROMPT, request(**keys), on_step=lambda step: steps.append((step.chunk, step.chunks)))
    assert levels_apart(got.video, wanted.video) <= 1 and steps == [(1, 2)] * 4 + [(2, 2)] * 4
    torch.testing.assert_close(got.audio, wanted.audio, atol=1e-4, rtol=0)
