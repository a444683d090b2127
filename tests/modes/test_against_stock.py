"""Each mode, from the public API, against stock diffusers in float32."""

from functools import partial

import numpy as np
import pytest
import torch
from diffusers import CosmosActionCondition

import visualgen as vg
from tests.helpers import file_bytes
from tests.modes.oracles import assert_agree, clip, load_stock, pictures, recording, run_classic, run_modular, run_ours
from tests.modes.requests import DROID, IMAGE, MOVES, OTHER, PROMPT, STATE, USUAL, VIDEO, request
from visualgen.pocket.export import SIGMAS

SEED = USUAL["seed"]
NO_TEMPLATES = {"use_duration_template": False, "use_resolution_template": False}
TEXTS = {"prompt": PROMPT, "negative_prompt": "blue", "num_inference_steps": 4}
SIZE = {"width": 96, "height": 64, "fps": 24.0}
HINTED = {"guidance_scale": 3.0, "control_guidance": 1.5}


@pytest.fixture
def ours(engines):
    return lambda model="base", **keys: run_ours(engines[model], PROMPT, request(**keys))


@pytest.fixture(scope="module")
def stock(omni):
    return load_stock(omni["base"])


@pytest.fixture(scope="module")
def shifted(omni):
    return load_stock(omni["base"], flow_shift=10.0)


@pytest.mark.parametrize(
    ("video", "indexes", "keep", "sound"),
    [
        (VIDEO, [0, 1], "first", False),
        (VIDEO, [0, 1, 2], "last", False),
        (VIDEO, [0, 1], "first", True),
        (VIDEO, [0, 2], "first", False),
        (VIDEO[:3], [0, 1], "last", False),
    ],
    ids=["first frames", "last frames", "with sound", "with a gap", "a short source"],
)
def test_continuation(ours, shifted, video, indexes, keep, sound):
    shared = {"num_frames": 17, "guidance_scale": 6.0, "condition_video_keep": keep}
    got = ours(
        video_reference=video, condition_video_latent_indexes=indexes, enable_audio=sound, **shared, **NO_TEMPLATES
    )
    theirs = {"video": pictures(video), "condition_frame_indexes_vision": indexes, "enable_sound": sound}
    assert_agree(got, run_classic(shifted, SEED, use_system_prompt=True, **theirs, **shared, **TEXTS, **SIZE))


def test_continuation_on_a_distilled_checkpoint(ours, omni):
    got = ours("distilled", video_reference=VIDEO, num_frames=17, **NO_TEMPLATES)
    call = {"prompt": PROMPT, "video": pictures(VIDEO), "num_frames": 17, "use_system_prompt": True, **SIZE}
    call |= {"add_duration_template": False, "add_resolution_template": False}
    assert_agree(got, run_modular(load_stock(omni["distilled"]), SEED, list(SIGMAS), **call))


@pytest.mark.parametrize(
    ("hints", "options"),
    [
        ({"edge": VIDEO[:9]}, {}),
        ({"depth": VIDEO[:9], "edge": OTHER[:9]}, {}),
        ({"seg": VIDEO}, {"num_video_frames_per_chunk": 9}),
        ({"blur": VIDEO[:9]}, {"num_first_chunk_conditional_frames": 5}),
        ({"edge": VIDEO[:19], "wsm": OTHER[:4]}, {"num_video_frames_per_chunk": 12, "num_conditional_frames": 5}),
        ({"depth": VIDEO[:11]}, {"num_video_frames_per_chunk": 5, "num_conditional_frames": 0}),
        ({"edge": VIDEO[:3]}, {"num_video_frames_per_chunk": 9, "control_guidance_interval": (900, 1000)}),
    ],
    ids=["one hint", "two", "three chunks", "a pinned start", "a mirrored hint", "no overlap", "an interval"],
)
def test_transfer(ours, shifted, hints, options):
    got = ours(video_reference=OTHER, emphasize_control_in_prompt=False, **hints, **options, **HINTED)
    theirs = {"control_videos": {kind: pictures(frames) for kind, frames in hints.items()}, "video": pictures(OTHER)}
    assert_agree(
        got, run_modular(shifted, SEED, use_system_prompt=False, **theirs, **options, **HINTED, **TEXTS, **SIZE)
    )


def stock_actions(stock, mode, source, *, view_point=None, domain="droid_lerobot", guidance=1.0, actions=None):
    given = {"video": pictures(source)} if mode == "inverse_dynamics" else {"image": pictures(source[:1])[0]}
    condition = CosmosActionCondition(
        mode, 8, domain, resolution_tier=256, raw_actions=actions, view_point=view_point, **given
    )
    with pytest.MonkeyPatch.context() as patch:
        if view_point is None:  # stock always writes a caption, and trtllm-serve never
            patch.setattr(stock, "_build_action_json_prompt", lambda prompt, **_: prompt)
        return run_classic(stock, SEED, action=condition, fps=15.0, guidance_scale=guidance, **TEXTS)


ON_CANVAS = {"width": None, "height": None, "action_resolution": 256, "frame_rate": 15, **DROID}


def test_forward_dynamics(ours, stock):
    got = ours(action_mode="forward_dynamics", image_reference=IMAGE, action=MOVES[:8], **ON_CANVAS)
    assert_agree(got, stock_actions(stock, "forward_dynamics", VIDEO, actions=torch.tensor(MOVES[:8])))
    assert np.array_equal(got.action, MOVES[:8])


def test_inverse_dynamics(ours, stock):
    got = ours(action_mode="inverse_dynamics", video_reference=VIDEO, **ON_CANVAS)
    assert_agree(got, stock_actions(stock, "inverse_dynamics", VIDEO))


@pytest.mark.parametrize("frames", [VIDEO, clip(1, width=304, height=160)], ids=["its edge", "its mirror image"])
def test_a_policy_whose_canvas_is_padded_with(ours, stock, frames):
    image = vg.MediaRef(file_bytes(frames[0]), "bytes")
    got = ours(action_mode="policy", image_reference=image, guidance_scale=3, **ON_CANVAS)
    assert_agree(got, stock_actions(stock, "policy", frames, guidance=3.0))


def test_a_policy_with_the_caption_of_training(ours, stock, engines):
    keys = ON_CANVAS | {
        "domain_name": "av",
        "view_point": "ego_view",
        "action_mode": "policy",
        "image_reference": IMAGE,
    }
    assert_agree(ours(**keys), stock_actions(stock, "policy", VIDEO, view_point="ego_view", domain="av"))
    caption = stock._build_action_json_prompt(
        PROMPT, view_point="ego_view", num_frames=9, fps=15, height=192, width=320
    )
    assert (
        engines["base"]._service.admit(PROMPT, request(**keys)).prompt_text == caption
    )  # the tokenizer knows few words


def test_a_large_picture_is_shrunk_as_in_stock_but_for_rounding(engines, stock):
    frames = clip(1, width=640, height=352) // 2 + 64  # away from 0 and 255, past which stock's floats overshoot
    keys = {"action_mode": "policy", "image_reference": vg.MediaRef(file_bytes(frames[0]), "bytes"), **ON_CANVAS}
    with recording(engines["base"]._executor.pipeline, "encode") as encoded:
        out = engines["base"].generate(PROMPT, request(**keys))
    canvas, *_ = stock._prepare_action_video_conditioning(pictures(frames), 256, 1, "cpu", torch.float32)
    assert np.abs(encoded[0] - 127.5 * (canvas[0].permute(1, 2, 3, 0).numpy() + 1)).max() < 1.5
    assert out.video.shape == (1, 9, 176, 320, 3)


@pytest.mark.parametrize("from_image", [False, True])
def test_sound(ours, stock, from_image):
    got = ours(image_reference=IMAGE if from_image else None, num_frames=17, enable_audio=True, **NO_TEMPLATES)
    image = pictures(VIDEO[:1])[0] if from_image else None
    wanted = run_classic(
        stock, SEED, image=image, num_frames=17, enable_sound=True, guidance_scale=6.0, **TEXTS, **SIZE
    )
    assert_agree(got, wanted)
    assert got.audio.shape == (2, 34560)


def first_pass_of_stock(stock, run):
    """Return the arguments of stock's first call of its transformer."""
    calls = []
    with stock.transformer.register_forward_pre_hook(lambda _, args, given: calls.append(given), with_kwargs=True):
        run()
    return dict(calls[0])


def first_pass_of_ours(engine, params):
    """Return the segments of our first forward pass, and their velocities."""
    calls = []
    transformer = engine._executor.pipeline.transformer
    with transformer.register_forward_hook(lambda _, args, velocities: calls.append((args[0], velocities))):
        engine.generate(PROMPT, params)
    return calls[0]


@torch.no_grad()
def test_the_state_row_agrees_with_stocks_transformer(engines, stock):
    """Stock's pipeline has no state, so its arguments for a policy are given one more row by hand."""
    keys = {"image_reference": IMAGE, "action": STATE, "width": None, "height": None, "action_resolution": 256}
    (video, actions), velocities = first_pass_of_ours(engines["policy"], request(**keys))
    rows = actions.latents[0, :, :, 0, 0].T
    assert np.array_equal(rows[0, :8], STATE) and rows.shape == (9, 64) and not rows[:, 8:].any()

    call = first_pass_of_stock(stock, partial(stock_actions, stock, "policy", VIDEO))
    first = int(call["action_sequence_indexes"][0])
    positions = call["position_ids"]
    state_position = positions[:, call["vision_sequence_indexes"][:1]]  # that of the first frame's corner
    call |= {
        "position_ids": torch.cat([positions[:, :first], state_position, positions[:, first:]], dim=1),
        "sequence_length": call["sequence_length"] + 1,
        "vision_tokens": [video.latents],
        "action_tokens": [rows],
        "action_token_shapes": [(9, 1, 1)],
        "action_sequence_indexes": torch.arange(first, first + 9),
        "action_mse_loss_indexes": torch.arange(first + 1, first + 9),
        "action_noisy_frame_indexes": [torch.arange(1, 9)],
    }
    (wanted_video,), _, (wanted_actions,) = stock.transformer(**call | {"return_dict": False})
    torch.testing.assert_close(velocities[0], wanted_video, atol=1e-4, rtol=0)
    torch.testing.assert_close(velocities[1][0, :8, :, 0, 0].T, wanted_actions[:, :8], atol=1e-4, rtol=0)


def test_a_policy_with_a_state_returns_only_its_actions(ours):
    got = ours("policy", image_reference=IMAGE, action=STATE)
    other = ours("policy", image_reference=IMAGE, action=-STATE)
    assert got.action.shape == (8, 8) and len(got.video) == 9
    assert not torch.allclose(got.action[0], torch.tensor(STATE)) and not torch.allclose(got.action, other.action)


@torch.no_grad()
def test_hints_that_share_no_positions_come_before_the_target_in_time(engines, shifted):
    """Stock has no such switch, so its target is moved by hand."""
    keys = {"depth": VIDEO[:9], "emphasize_control_in_prompt": False, "share_vision_temporal_positions": False}
    (hint, target), velocities = first_pass_of_ours(engines["base"], request(**keys))
    theirs = {"control_videos": {"depth": pictures(VIDEO[:9])}, "use_system_prompt": False, **TEXTS, **SIZE}
    call = first_pass_of_stock(shifted, partial(run_modular, shifted, SEED, **theirs))
    call["position_ids"][0, -3 * 2 * 3 :] += 3  # each has 3 latent frames of 2 x 3 tokens
    call |= {"vision_tokens": [hint.latents, target.latents], "return_dict": False}
    (_, wanted), *_ = shifted.transformer(**call)
    torch.testing.assert_close(velocities[1], wanted, atol=1e-4, rtol=0)
